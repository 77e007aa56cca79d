"""True and integer division, remainders, and greatest common divisors."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.promotion import floating, result_type
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import FLOATS, INTEGERS, promoted, require, scaling_operands
from refflow.ops.rules.result_meta import elementwise


@op(
    method=True,
    inplace=True,
    out=True,
    operator="truediv",
    aliases=["divide", "Tensor.__idiv__"],
)
def div(
    input: Tensor | Number,
    other: Tensor | Number,
    *,
    rounding_mode: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Divides elementwise: `input / other`.

    The result is a float even for integers. `rounding_mode` "trunc" rounds the quotient towards 0
    and "floor" towards -inf, and with either one integers stay integers.

    >>> refflow.tensor([7, -7]) / 2
    tensor([ 3.5000, -3.5000])
    >>> refflow.div(refflow.tensor([7, -7]), 2, rounding_mode="trunc")
    tensor([ 3, -3])
    """
    dtype = result_type(input, other)
    if rounding_mode is None:
        dtype, divide = floating(dtype), _div
    elif rounding_mode in ("trunc", "floor"):
        require(dtype, INTEGERS + FLOATS)
        divide = _trunc_divide if rounding_mode == "trunc" else _floor_divide
    else:
        raise RuntimeError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    x, y = scaling_operands(input, other, dtype)
    return divide(elementwise(x, y, dtype=dtype, out=out), x, y)


@primitive(
    Rounding.POINTWISE,
    linear_in=["x"],
    x=lambda grad, y: grad / y.conj(),
    y=lambda grad, x, y: -grad * (x / y / y).conj(),
)
def _div(x: Array, y: Array) -> Array:
    return x / y


@op(method=True, inplace=True, out=True)
def true_divide(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """Divides without rounding, so integers become floats."""
    return div(input, other)


@op(method=True, inplace=True, out=True, operator="floordiv")
def floor_divide(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """Divides and rounds down, as Python's `//` does. An integer divisor of 0 raises an error.

    >>> refflow.tensor([7, -7]) // 2
    tensor([ 3, -4])
    """
    return div(input, other, rounding_mode="floor")


def flat_gradient(grad: Tensor) -> Tensor:
    """Returns zeros, the gradient of a piecewise constant function."""
    return grad.new_zeros(grad.shape)


def nonzero_divisor(y: Array) -> Array:
    if y.dtype.kind != "f" and not y.all():
        raise RuntimeError("ZeroDivisionError: an integer divisor is 0")
    return y


@primitive(Rounding.DECISION, x=flat_gradient, y=flat_gradient)
def _floor_divide(x: Array, y: Array) -> Array:
    return x // nonzero_divisor(y)


@primitive(Rounding.DECISION, x=flat_gradient, y=flat_gradient)
def _trunc_divide(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return np.trunc(x / y)
    return (x - np.fmod(x, nonzero_divisor(y))) // y


@op(method=True, inplace=True, out=True, operator="mod")
def remainder(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """Computes the remainder of `floor_divide`, which has the sign of `other`.

    This is Python's `%`, except that a result of zero has the sign of `input`.

    >>> refflow.tensor([7, -7]) % 3
    tensor([1, 2])
    """
    x, y = promoted(input, other, accept=INTEGERS + FLOATS)
    return _remainder(elementwise(x, y, out=out), x, y)


@primitive(Rounding.DECISION, x=lambda grad: grad, y=lambda grad, x, y: -grad * (x // y))
def _remainder(x: Array, y: Array) -> Array:
    rest = x % nonzero_divisor(y)
    return np.where(rest == 0, np.copysign(rest, x), rest) if rest.dtype.kind == "f" else rest


@op(method=True, inplace=True, out=True)
def fmod(input: Tensor, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Computes the remainder of a truncating division, which has the sign of `input`, as in C.

    >>> refflow.tensor([7, -7]).fmod(3)
    tensor([ 1, -1])
    """
    x, y = promoted(input, other, accept=INTEGERS + FLOATS)
    return _fmod(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.DECISION,
    x=lambda grad: grad,
    y=lambda grad, x, y: -grad * x.div(y, rounding_mode="trunc"),
)
def _fmod(x: Array, y: Array) -> Array:
    return np.fmod(x, nonzero_divisor(y))


@op(method=True, inplace=True, out=True, aliases=["gcd_"])
def gcd(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the greatest common divisor of the absolute values. `gcd(0, 0)` is 0."""
    x, y = promoted(input, other, accept=INTEGERS)
    return _gcd(elementwise(x, y, out=out), x, y)


@primitive(Rounding.DECISION)
def _gcd(x: Array, y: Array) -> Array:
    return np.gcd(x, y)


@op(method=True, inplace=True, out=True, aliases=["lcm_"])
def lcm(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the least common multiple of the absolute values.

    It is 0 if either operand is 0, and wraps around if it is too large for the dtype.
    """
    x, y = promoted(input, other, accept=INTEGERS)
    return _lcm(elementwise(x, y, out=out), x, y)


@primitive(Rounding.DECISION)
def _lcm(x: Array, y: Array) -> Array:
    # C multiplies narrow integers in 32 bits, so that they wrap only after the sign is dropped.
    wide = x.astype(np.promote_types(x.dtype, np.int32))
    divisor = np.gcd(wide, y)
    return np.abs(wide // np.where(divisor == 0, 1, divisor) * y)
