"""Ops on how a float is stored: its sign, mantissa and exponent, and NaN and the infinities."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, copy, decomposition, primitive
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.storage import Array
from refflow.ops.pointwise import complex_numbers
from refflow.ops.pointwise.division import flat_gradient
from refflow.ops.rules.operands import FLOATS, REALS, constant, promoted, promoted_floating, require
from refflow.ops.rules.result_meta import dense_like, elementwise, pointwise_result


@op(method=True, inplace=True, out=Out.EXACT, aliases=["nan_to_num_"])
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN, +inf and -inf.

    The defaults are 0 and the dtype's largest and lowest finite values.

    >>> refflow.tensor([float("nan"), float("inf"), 1.0]).nan_to_num(posinf=9.0)
    tensor([0., 9., 1.])
    """
    if not input.dtype.is_inexact:
        return input.clone()
    if input.is_complex():
        parts = nan_to_num(complex_numbers.view_as_real(input.resolve_conj()), nan, posinf, neginf)
        result = complex_numbers.view_as_complex(parts)
        wanted = dense_like(input)
        return result if result._desc == wanted else copy(wanted, result)
    limits = dtypes.finfo(input.dtype)
    given = (
        nan or 0.0,
        limits.max if posinf is None else posinf,
        limits.min if neginf is None else neginf,
    )
    return _nan_to_num.into(elementwise(input), input, *(constant(x, input.dtype) for x in given))


@decomposition(pointwise_result, elementwise=True, x=lambda grad, x: grad.where(x.isfinite(), 0))
def _nan_to_num(x: Tensor, nan: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return x.where(x == x, nan).where(x != math.inf, high).where(x != -math.inf, low)


@op(method=True, out=Out.EXACT)
def signbit(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns whether the sign bit is set. It is set for -0."""
    require(input.dtype, REALS)
    if not input.is_floating_point():
        return input < 0
    return _signbit(elementwise(input, dtype=dtypes.bool, out=out), input)


@primitive(Rounding.DECISION)
def _signbit(x: Array) -> Array:
    return np.signbit(x)


@op(method=True, inplace=True, out=True)
def copysign(input: Tensor, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Combines the magnitude of `input` with the sign bit of `other`. Integers become floats."""
    x, y = promoted_floating(input, other, accept=REALS)
    return _copysign(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.SELECTION, x=lambda grad, x, result: grad * (x.sign() * result.sign()), y=flat_gradient
)
def _copysign(x: Array, y: Array) -> Array:
    return np.copysign(x, y)


class MantissaAndExponent(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


@op(method=True, out=Out.EXACT)
def frexp(input: Tensor) -> MantissaAndExponent:
    """Splits each element into `mantissa · 2 ** exponent`.

    The mantissa has ½ <= |mantissa| < 1, except for zeros, infinities and NaN.
    """
    if not input.is_floating_point():
        raise RuntimeError(f"input must be a floating-point tensor, not {input.dtype.name}")
    exponent = _exponent(dense_like(input, dtypes.int32), input)
    return MantissaAndExponent(_mantissa(dense_like(input), input), exponent)


@primitive(Rounding.DECISION)
def _exponent(x: Array) -> Array:
    return np.frexp(x)[1]


@primitive(Rounding.DECISION, x=lambda grad, x: grad.ldexp(-x.frexp().exponent))
def _mantissa(x: Array) -> Array:
    return np.frexp(x)[0]


@op(method=True, inplace=True, out=True, aliases=["ldexp_"])
def ldexp(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `input * 2 ** other`, even where the power alone would overflow or underflow."""
    x, y = promoted_floating(input, other)
    if not other.dtype.is_inexact:
        y = other.to(dtypes.accumulator(x.dtype))  # bfloat16 cannot even hold 257.
    return _ldexp(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, y: ldexp(grad, y.conj()),
    y=lambda grad, result: grad * result.conj() * math.log(2),
)
def _ldexp(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        return x * np.exp2(y)
    whole = np.nan_to_num(np.trunc(y)).clip(-_BEYOND_EXPONENTS, _BEYOND_EXPONENTS)
    fraction = np.where(np.isfinite(y), np.fmod(y, 1), y)
    return np.ldexp(x, whole.astype(int)) * np.exp2(fraction)


_BEYOND_EXPONENTS = 2200  # This many doublings take the smallest float64 past the largest.


@op(method=True, inplace=True, out=True)
def nextafter(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns the next representable float after `input` in the direction of `other`."""
    x, y = promoted(input, other, accept=FLOATS)
    return _nextafter(elementwise(x, y, out=out), x, y, dtype=x.dtype)


@primitive(Rounding.DECISION, x=lambda grad, x, y: grad.where(x != y, 0), y=flat_gradient)
def _nextafter(x: Array, y: Array, *, dtype: dtypes.dtype) -> Array:
    stepped = np.nextafter(arrays.cast(x, dtype), arrays.cast(y, dtype))
    return np.where(x == y, y, stepped.astype(x.dtype))
