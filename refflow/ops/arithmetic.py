"""Sums, products, quotients and powers of two operands, which promote and broadcast."""

from __future__ import annotations

import numpy as np

from refflow.core import dtypes
from refflow.core.dtypes import Category, Number
from refflow.core.op import Out, op
from refflow.core.primitive import Kind, primitive
from refflow.core.promotion import dtype_of_number, floating, result_type
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.elementary import _rsqrt, _sqrt
from refflow.ops.rules.layouts import elementwise
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    REALS,
    as_floating,
    fitting,
    promoted,
    require,
    scaling_operands,
    to_dtype,
)


@op(method=True, inplace=True, out=True, operator="add")
def add(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input + alpha * other`. For bools that is "or"."""
    x, y = promoted(input, other)
    if type(alpha) is not int:
        _check_alpha(alpha, x.dtype)
    if alpha == 1:
        return _add(elementwise(x, y, out=out), x, y)
    return _add_scaled(elementwise(x, y, out=out), x, y, fitting(alpha, x.dtype, "alpha"))


@primitive(Kind.POINTWISE, x=lambda grad: grad, y=lambda grad: grad)
def _add(x: Array, y: Array) -> Array:
    return x + y


@primitive(Kind.POINTWISE, x=lambda grad: grad, y=lambda grad, alpha: grad * alpha.conj())
def _add_scaled(x: Array, y: Array, alpha: Array) -> Array:
    return x + alpha * y


def _check_alpha(alpha: Number, dtype: dtypes.dtype) -> None:
    kind = dtype_of_number(alpha).category
    is_misplaced_bool = kind is Category.BOOL and dtype is not dtypes.bool
    if is_misplaced_bool or kind > max(dtype.category, Category.INTEGER):
        raise RuntimeError(f"alpha {alpha!r} does not suit operands of dtype {dtype.name}")


@op(method=True, inplace=True, out=True, operator="sub", aliases=["subtract"])
def sub(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input - alpha * other`. Neither may be bool, even where the other is not."""
    if _is_bool(input) or _is_bool(other):
        raise NotImplementedError("bools cannot be subtracted; use `^` or `~`")
    x, y = promoted(input, other)
    if type(alpha) is not int:
        _check_alpha(alpha, x.dtype)
    if alpha == 1:
        return _sub(elementwise(x, y, out=out), x, y)
    return _add_scaled(elementwise(x, y, out=out), x, y, fitting(-alpha, x.dtype, "alpha"))


def _is_bool(operand: Tensor | Number) -> bool:
    return operand.dtype is dtypes.bool if isinstance(operand, Tensor) else type(operand) is bool


@primitive(Kind.POINTWISE, x=lambda grad: grad, y=lambda grad: -grad)
def _sub(x: Array, y: Array) -> Array:
    return x - y


@op()
def rsub(input: Tensor, other: Tensor | Number, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@op(method=True, inplace=True, out=True, operator="mul", aliases=["multiply"])
def mul(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input * other`. For bools that is "and"."""
    dtype = result_type(input, other)
    x, y = scaling_operands(input, other, dtype)
    return _mul(elementwise(x, y, dtype=dtype, out=out), x, y)


@primitive(Kind.POINTWISE, x=lambda grad, y: grad * y.conj(), y=lambda grad, x: grad * x.conj())
def _mul(x: Array, y: Array) -> Array:
    return x * y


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
    """`input / other`, a float even for integers, unless it is rounded by "trunc" or "floor"."""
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
    Kind.POINTWISE,
    x=lambda grad, y: grad / y.conj(),
    y=lambda grad, x, y: -grad * (x / y / y).conj(),
)
def _div(x: Array, y: Array) -> Array:
    return x / y


@op(method=True, inplace=True, out=True)
def true_divide(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """`div` without rounding."""
    return div(input, other)


@op("Tensor.")
def __div__(self: Tensor, other: Tensor | Number) -> Tensor:
    """`self / other`, by Python 2's name for it."""
    return div(self, other)


@op("Tensor.")
def __rdiv__(self: Tensor, other: Tensor | Number) -> Tensor:
    """`other / self`, by Python 2's name for it. An integer `self` becomes a float first."""
    y, x = promoted(as_floating(self), other)
    return _div(elementwise(y, x), x, y)


@op(method=True, inplace=True, out=True, operator="floordiv")
def floor_divide(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The quotient rounded down, as Python's `//`. An integer divisor of 0 is an error."""
    return div(input, other, rounding_mode="floor")


def flat_gradient(grad: Tensor) -> Tensor:
    """The gradient of a function that moves only in steps."""
    return grad.new_zeros(grad.shape)


def nonzero_divisor(y: Array) -> Array:
    if y.dtype.kind != "f" and not y.all():
        raise RuntimeError("ZeroDivisionError: an integer divisor is 0")
    return y


@primitive(Kind.COMPARES, x=flat_gradient, y=flat_gradient)
def _floor_divide(x: Array, y: Array) -> Array:
    return x // nonzero_divisor(y)


@primitive(Kind.COMPARES, x=flat_gradient, y=flat_gradient)
def _trunc_divide(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return np.trunc(x / y)
    return (x - np.fmod(x, nonzero_divisor(y))) // y


@op(method=True, inplace=True, out=True, operator="mod")
def remainder(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """What `floor_divide` leaves over, with the sign of `other`: Python's `%`.

    Unlike in Python, a result of zero has the sign of `input`.
    """
    x, y = promoted(input, other, accept=INTEGERS + FLOATS)
    return _remainder(elementwise(x, y, out=out), x, y)


@primitive(Kind.COMPARES, x=lambda grad: grad, y=lambda grad, x, y: -grad * (x // y))
def _remainder(x: Array, y: Array) -> Array:
    rest = x % nonzero_divisor(y)
    return np.where(rest == 0, np.copysign(rest, x), rest) if rest.dtype.kind == "f" else rest


@op(method=True, inplace=True, out=True)
def fmod(input: Tensor, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """What a truncating division leaves over, with the sign of `input`: C's `fmod`."""
    x, y = promoted(input, other, accept=INTEGERS + FLOATS)
    return _fmod(elementwise(x, y, out=out), x, y)


@primitive(
    Kind.COMPARES,
    x=lambda grad: grad,
    y=lambda grad, x, y: -grad * x.div(y, rounding_mode="trunc"),
)
def _fmod(x: Array, y: Array) -> Array:
    return np.fmod(x, nonzero_divisor(y))


@op(method=True, inplace=True, out=True, operator="pow")
def pow(input: Tensor | Number, exponent: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`. An integer to a negative power is truncated, or refused for a number.

    The number 0.5 as the exponent means `sqrt`, which differs from a power at -0 and -inf.
    """
    x, y = promoted(input, exponent)
    if isinstance(exponent, Tensor):
        require(x.dtype, INTEGERS + FLOATS + COMPLEX)
    elif not x.dtype.is_inexact:
        if exponent.real < 0:
            raise RuntimeError(f"integers cannot be raised to the negative power {exponent}")
        y = fitting(exponent, x.dtype, "exponent")
    elif exponent in (0.5, -0.5):
        return (_sqrt if exponent == 0.5 else _rsqrt)(elementwise(x, out=out), x)
    elif exponent == 2:
        return _mul(elementwise(x, out=out), x, x)
    return _pow(elementwise(x, y, out=out), x, y)


def _pow_gradient_of_base(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return (grad * (y * x ** (y - 1)).conj()).where(y != 0, 0)


def _pow_gradient_of_exponent(grad: Tensor, x: Tensor, y: Tensor, result: Tensor) -> Tensor:
    is_flat = (x == 0) & (y.real >= 0) & (y == y.real)  # 0 ** y stays 0, though log(0) is -inf
    return grad * (result * x.log()).where(~is_flat, 0).conj()


@primitive(Kind.POINTWISE, x=_pow_gradient_of_base, y=_pow_gradient_of_exponent)
def _pow(x: Array, y: Array) -> Array:
    if x.dtype.kind == "i":  # 1 / x ** n truncates to 0, unless x is 1 or -1
        return np.where(y >= 0, x ** np.maximum(y, 0), (np.abs(x) == 1) * x ** (y & 1))
    return x**y


@op(method=True, out=True)
def float_power(input: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    """`pow` in float64, or in complex128 if either operand is complex."""
    dtype = dtypes.complex128 if result_type(input, exponent).is_complex else dtypes.float64
    power = exponent.to(dtype) if isinstance(exponent, Tensor) else exponent
    return pow(to_dtype(input, dtype), power)


@op("Tensor.")
def float_power_(self: Tensor, exponent: Tensor | Number) -> Tensor:
    """`float_power` in place, for a tensor that has the result's dtype already."""
    result = float_power(self, exponent)
    if result.dtype is not self.dtype:
        raise RuntimeError(f"the result is {result.dtype.name}, but self is {self.dtype.name}")
    return result


@op(method=True, inplace=True, out=True, aliases=["square_"])
def square(input: Tensor) -> Tensor:
    """`input ** 2`, so bools become int64."""
    return input**2


@op(
    method=True,
    inplace=True,
    out=Out.EXACT,
    operator="neg",
    aliases=["neg_", "negative", "negative_"],
)
def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`-input`. Integers wrap around, and bools are refused."""
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    return _neg(elementwise(input, out=out), input)


@primitive(Kind.POINTWISE, x=lambda grad: -grad)
def _neg(x: Array) -> Array:
    return -x


@op(method=True, operator="pos")
def positive(input: Tensor) -> Tensor:
    """`input` itself. Bools are refused."""
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    return input


@op(method=True, out=Out.EXACT, operator="abs", aliases=["absolute"])
def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The magnitude, which is real for complex numbers. Its gradient at 0 is 0."""
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    return _abs(elementwise(input, dtype=input.dtype.to_real(), out=out), input)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad * x.sgn())
def _abs(x: Array) -> Array:
    return np.abs(x)


@op(method=True, aliases=["absolute_"])
def abs_(input: Tensor) -> Tensor:
    """`abs` in place. A complex tensor is refused, since its magnitudes are of another dtype."""
    if input.is_complex():
        raise RuntimeError(f"in-place abs is not supported for {input.dtype.name}")
    return abs(input)


@op(method=True, inplace=True, out=Out.EXACT)
def sign(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """-1, 0 or 1. The sign of NaN is 0."""
    require(input.dtype, REALS)
    return _sign(elementwise(input, out=out), input)


@primitive(Kind.COMPARES, x=flat_gradient)
def _sign(x: Array) -> Array:
    return np.where(x < 0, -1, x > 0)


@op(method=True, inplace=True, out=Out.EXACT)
def sgn(input: Tensor) -> Tensor:
    """`sign`, extended to complex numbers as `z / |z|`, and 0 at 0."""
    if not input.is_complex():
        return input.sign()
    return (input / input.abs().where(input != 0, 1)).where(input != 0, 0)
