"""Bitwise and logical operations, and shifts."""

from __future__ import annotations

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import BOOLS, INTEGERS, promoted, require
from refflow.ops.rules.result_meta import elementwise


@op(method=True, inplace=True, out=True, operator="and")
def bitwise_and(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """Computes the bitwise "and" of integers or bools."""
    x, y = promoted(input, other, accept=BOOLS + INTEGERS)
    return _bitwise_and(elementwise(x, y, out=out), x, y)


@primitive(Rounding.DECISION)
def _bitwise_and(x: Array, y: Array) -> Array:
    return x & y


@op(method=True, inplace=True, out=True, operator="or")
def bitwise_or(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """Computes the bitwise "or" of integers or bools."""
    x, y = promoted(input, other, accept=BOOLS + INTEGERS)
    return _bitwise_or(elementwise(x, y, out=out), x, y)


@primitive(Rounding.DECISION)
def _bitwise_or(x: Array, y: Array) -> Array:
    return x | y


@op(method=True, inplace=True, out=True, operator="xor")
def bitwise_xor(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """Computes the bitwise exclusive "or" of integers or bools."""
    x, y = promoted(input, other, accept=BOOLS + INTEGERS)
    return _bitwise_xor(elementwise(x, y, out=out), x, y)


@primitive(Rounding.DECISION)
def _bitwise_xor(x: Array, y: Array) -> Array:
    return x ^ y


@op(method=True, inplace=True, out=True)
def bitwise_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Inverts every bit of an integer, or negates a bool."""
    require(input.dtype, BOOLS + INTEGERS)
    return _bitwise_not(elementwise(input, out=out), input)


@primitive(Rounding.DECISION)
def _bitwise_not(x: Array) -> Array:
    return ~x


@op("Tensor.")
def __invert__(self: Tensor) -> Tensor:
    """Computes `~self`. It differs from `bitwise_not` only in raising TypeError for floats."""
    if self.dtype.is_inexact:
        raise TypeError(f"~ needs an integer or boolean tensor, not {self.dtype.name}")
    return bitwise_not(self)


def _truth_meta(x: Tensor, y: Tensor) -> TensorMeta:
    return elementwise(x, y, dtype=dtypes.bool)


@op(method=True, inplace=True, out=True)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Returns True where both operands are nonzero.

    >>> refflow.logical_and(refflow.tensor([0, 1, 2]), refflow.tensor([1, 0, 3]))
    tensor([False, False,  True])
    """
    truth: Tensor = _logical_and(input, other)
    return truth


@decomposition(_truth_meta, gradients=lambda: ())
def _logical_and(x: Tensor, y: Tensor) -> Tensor:
    return x.bool() & y.bool()


@op(method=True, inplace=True, out=True)
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Returns True where at least one operand is nonzero."""
    truth: Tensor = _logical_or(input, other)
    return truth


@decomposition(_truth_meta, gradients=lambda: ())
def _logical_or(x: Tensor, y: Tensor) -> Tensor:
    return x.bool() | y.bool()


@op(method=True, inplace=True, out=True)
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Returns True where exactly one operand is nonzero."""
    truth: Tensor = _logical_xor(input, other)
    return truth


@decomposition(_truth_meta, gradients=lambda: ())
def _logical_xor(x: Tensor, y: Tensor) -> Tensor:
    return x.bool() ^ y.bool()


@op(method=True, inplace=True, out=True)
def logical_not(input: Tensor) -> Tensor:
    """Returns True where `input` is zero.

    >>> refflow.tensor([0, 5]).logical_not()
    tensor([ True, False])
    """
    return ~input if input.dtype is dtypes.bool else input == 0


@op(method=True, inplace=True, out=True, operator="lshift")
def bitwise_left_shift(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """Shifts bits to the left. A count that is negative, or at least the dtype's width, gives 0."""
    x, y = promoted(input, other, accept=INTEGERS)
    return _left_shift(elementwise(x, y, out=out), x, y)


@primitive(Rounding.DECISION)
def _left_shift(x: Array, y: Array) -> Array:
    return x << y


@op(method=True, inplace=True, out=True, operator="rshift")
def bitwise_right_shift(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """Shifts bits to the right, and fills in the sign.

    A count that is negative, or at least the dtype's width, leaves only the sign: 0 or -1.
    """
    x, y = promoted(input, other, accept=INTEGERS)
    return _right_shift(elementwise(x, y, out=out), x, y)


@primitive(Rounding.DECISION)
def _right_shift(x: Array, y: Array) -> Array:
    return x >> y
