"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import (
    FLOATS,
    REALS,
    as_floating,
    promoted,
    promoted_floating,
    widened,
)
from refflow.ops.rules.result_meta import elementwise


@op(method=True, inplace=True, out=True, aliases=["sin_"])
def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the sine of an angle in radians.

    >>> refflow.tensor([0.0, 0.5]).sin()
    tensor([0.0000, 0.4794])
    """
    x = as_floating(input)
    return _sin(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * x.cos().conj())
def _sin(x: Array) -> Array:
    return np.sin(x)


@op(method=True, inplace=True, out=True, aliases=["cos_"])
def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the cosine of an angle in radians.

    >>> refflow.tensor([0.0, 0.5]).cos()
    tensor([1.0000, 0.8776])
    """
    x = as_floating(input)
    return _cos(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: -grad * x.sin().conj())
def _cos(x: Array) -> Array:
    return np.cos(x)


@op(method=True, inplace=True, out=True, aliases=["tan_"])
def tan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the tangent of an angle in radians."""
    x = as_floating(input)
    return _tan(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, result: grad * (1 + result * result).conj())
def _tan(x: Array) -> Array:
    return np.tan(x)


def one_minus_square(x: Tensor) -> Tensor:
    """Computes `1 - x²` as a product, which stays accurate near ±1."""
    return (1 - x) * (1 + x)


@op(method=True, inplace=True, out=True, aliases=["asin_", "arcsin", "arcsin_"])
def asin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the inverse sine, from -π/2 to π/2. It is NaN for a real number outside [-1, 1]."""
    x = as_floating(input)
    return _asin(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * one_minus_square(x).rsqrt().conj())
def _asin(x: Array) -> Array:
    return np.arcsin(x)


@op(method=True, inplace=True, out=True, aliases=["acos_", "arccos", "arccos_"])
def acos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the inverse cosine, from 0 to π. It is NaN for a real number outside [-1, 1]."""
    x = as_floating(input)
    return _acos(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: -grad * one_minus_square(x).rsqrt().conj())
def _acos(x: Array) -> Array:
    return np.arccos(x)


@op(method=True, inplace=True, out=True, aliases=["atan_", "arctan", "arctan_"])
def atan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the inverse tangent, from -π/2 to π/2."""
    x = as_floating(input)
    return _atan(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad / (1 + x * x).conj())
def _atan(x: Array) -> Array:
    return np.arctan(x)


@op(method=True, inplace=True, out=True, aliases=["arctan2"])
def atan2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the angle of the point (x=`other`, y=`input`), from -π to π.

    The sign of a zero decides the quadrant.

    >>> refflow.atan2(refflow.tensor([1.0, 0.0]), refflow.tensor([1.0, -1.0]))
    tensor([0.7854, 3.1416])
    """
    y, x = promoted_floating(input, other, accept=REALS)
    return _atan2(elementwise(y, x, out=out), y, x)


def _over_squared_distance(side: Tensor, x: Tensor, y: Tensor) -> Tensor:
    distance = hypot(x, y)
    distance = distance.where(distance != 0, 1)  # The gradient at the origin is 0.
    return side / distance / distance


@primitive(
    Rounding.POINTWISE,
    y=lambda grad, y, x: grad * _over_squared_distance(x, x, y),
    x=lambda grad, y, x: -grad * _over_squared_distance(y, x, y),
)
def _atan2(y: Array, x: Array) -> Array:
    return np.arctan2(y, x)


@op(method=True, inplace=True, out=True)
def hypot(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `√(input² + other²)` for floats, without overflow in the squares."""
    x, y = promoted(input, other, accept=FLOATS)
    return _hypot(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, x, result: grad * (x / result),
    y=lambda grad, y, result: grad * (y / result),
)
def _hypot(x: Array, y: Array) -> Array:
    return np.hypot(x, y)


@op(method=True, inplace=True, out=True, aliases=["deg2rad_"])
def deg2rad(input: Tensor) -> Tensor:
    """Converts angles from degrees to radians."""
    return _angles(input) * (math.pi / 180)


@op(method=True, inplace=True, out=True, aliases=["rad2deg_"])
def rad2deg(input: Tensor) -> Tensor:
    """Converts angles from radians to degrees."""
    return _angles(input) * (180 / math.pi)


def _angles(x: Tensor) -> Tensor:
    if x.is_complex():
        raise RuntimeError(f"angles must be real, not {x.dtype.name}")
    return as_floating(x)


@op(method=True, inplace=True, out=True, aliases=["sinc_", "special.sinc"])
def sinc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `sin(πx) / (πx)`. It is 1 at 0, and exactly 0 at every other integer."""
    x = as_floating(input)
    return _sinc(elementwise(x, out=out), x)


def _sinc_gradient(grad: Tensor, x: Tensor) -> Tensor:
    x = widened(x)
    # Here the closed form cancels, and four terms of the series are enough.
    is_small = x.abs() < 0.01
    far, square = x.where(~is_small, 1), (math.pi * x.where(is_small, 0)) ** 2
    series = math.pi**2 * x * (-1 / 3 + square * (1 / 30 + square * (square / 45360 - 1 / 840)))
    return grad * series.where(is_small, ((math.pi * far).cos() - far.sinc()) / far).conj()


@primitive(Rounding.POINTWISE, x=_sinc_gradient)
def _sinc(x: Array) -> Array:
    # The integer part is removed first, because πx is rounded and x - whole is exact.
    whole = np.rint(x.real)
    sine = np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))
    return np.where(np.abs(x) < 1e-9, 1, sine / np.pi / x)
