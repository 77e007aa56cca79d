"""Bitwise ops on integers and bools, and logical ops on whether numbers are nonzero."""

from __future__ import annotations

from refflow.core.dtypes import Number
from refflow.core.op import op
from refflow.core.primitive import Kind, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.layouts import elementwise
from refflow.ops.rules.operands import BOOLS, INTEGERS, promoted, require


@op(method=True, inplace=True, out=True, operator="and")
def bitwise_and(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input & other`."""
    x, y = promoted(input, other, accept=BOOLS + INTEGERS)
    return _bitwise_and(elementwise(x, y, out=out), x, y)


@primitive(Kind.COMPARES)
def _bitwise_and(x: Array, y: Array) -> Array:
    return x & y


@op(method=True, inplace=True, out=True, operator="or")
def bitwise_or(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input | other`."""
    x, y = promoted(input, other, accept=BOOLS + INTEGERS)
    return _bitwise_or(elementwise(x, y, out=out), x, y)


@primitive(Kind.COMPARES)
def _bitwise_or(x: Array, y: Array) -> Array:
    return x | y


@op(method=True, inplace=True, out=True, operator="xor")
def bitwise_xor(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input ^ other`."""
    x, y = promoted(input, other, accept=BOOLS + INTEGERS)
    return _bitwise_xor(elementwise(x, y, out=out), x, y)


@primitive(Kind.COMPARES)
def _bitwise_xor(x: Array, y: Array) -> Array:
    return x ^ y


@op(method=True, inplace=True, out=True)
def bitwise_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`~input`."""
    require(input.dtype, BOOLS + INTEGERS)
    return _bitwise_not(elementwise(input, out=out), input)


@primitive(Kind.COMPARES)
def _bitwise_not(x: Array) -> Array:
    return ~x


@op("Tensor.")
def __invert__(self: Tensor) -> Tensor:
    """`bitwise_not`, which as an operator refuses floats with a TypeError."""
    if self.dtype.is_inexact:
        raise TypeError(f"~ needs an integer or boolean tensor, not {self.dtype.name}")
    return bitwise_not(self)


@op(method=True, inplace=True, out=True)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both are nonzero."""
    return input.bool() & other.bool()


@op(method=True, inplace=True, out=True)
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either is nonzero."""
    return input.bool() | other.bool()


@op(method=True, inplace=True, out=True)
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one is nonzero."""
    return input.bool() ^ other.bool()


@op(method=True, inplace=True, out=True)
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return ~input.bool()
