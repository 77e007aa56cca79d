"""Bessel and Airy functions of real numbers. Integers and bools become floats.

As in PyTorch, only `i0`, `i1` and their scaled forms have gradients and take 16-bit floats.
"""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import REALS, as_floating, as_wide_floating
from refflow.ops.rules.result_meta import elementwise

_STEP = 3 / 16  # The step of the trapezoid rule for K.
_HANKEL_THRESHOLD = 2.0  # Above this, J and Y are computed from the Hankel function.


@op(method=True, inplace=True, out=True, aliases=["i0_", "special.i0"])
def i0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes I₀, the modified Bessel function of the first kind and order 0."""
    x = as_floating(input, REALS)
    return _i0(elementwise(x, out=out), x)


def _unscaled(scaled: Array, x: Array) -> Array:
    """Computes `scaled · exp(|x|)` in two halves, since the exponential alone may overflow."""
    half = np.exp(np.abs(x) / 2)
    return scaled * half * half


def _i0_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad * i1(x)


@primitive(Rounding.POINTWISE, x=_i0_gradient)
def _i0(x: Array) -> Array:
    return np.where(np.abs(x) < 2, _i0_series(x), _unscaled(scipy.special.i0e(x), x))


def _i0_series(x: Array) -> Array:
    """Sums `(x / 2) ** 2k / k!²`. Below 2 this is several ulp more accurate than SciPy."""
    total = np.ones_like(x)
    for k in range(12, 0, -1):
        total = 1 + total * (x / (2 * k)) ** 2
    return total


@op("special.", out=True)
def i0e(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `exp(-|x|) · I₀(x)`, which never overflows."""
    x = as_floating(input, REALS)
    return _i0e(elementwise(x, out=out), x)


def _i0e_gradient(grad: Tensor, x: Tensor, result: Tensor) -> Tensor:
    return grad * (i1e(x) - x.sign() * result)


@primitive(Rounding.POINTWISE, x=_i0e_gradient)
def _i0e(x: Array) -> Array:
    return np.where(np.abs(x) < 2, _i0_series(x) * np.exp(-np.abs(x)), scipy.special.i0e(x))


def _divided_by_x(values: Tensor, x: Tensor) -> Tensor:
    """Computes `values / x` for a function of order 1, whose limit at 0 is ½."""
    is_small = x.abs() < dtypes.finfo(x.dtype).tiny
    return (values / x.where(~is_small, 1)).where(~is_small, 0.5)


@op("special.", out=True)
def i1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes I₁, the modified Bessel function of the first kind and order 1."""
    x = as_floating(input, REALS)
    return _i1(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x, result: grad * (i0(x) - _divided_by_x(result, x)))
def _i1(x: Array) -> Array:
    return _unscaled(scipy.special.i1e(x), x)


@op("special.", out=True)
def i1e(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `exp(-|x|) · I₁(x)`, which never overflows."""
    x = as_floating(input, REALS)
    return _i1e(elementwise(x, out=out), x)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, x, result: grad * (i0e(x) - x.sign() * result - _divided_by_x(result, x)),
)
def _i1e(x: Array) -> Array:
    return scipy.special.i1e(x)


@op("special.", out=True)
def modified_bessel_i0(input: Tensor) -> Tensor:
    """Computes `i0`, without a gradient."""
    return i0(as_wide_floating(input).detach())


@op("special.", out=True)
def modified_bessel_i1(input: Tensor) -> Tensor:
    """Computes `i1`, without a gradient."""
    return i1(as_wide_floating(input).detach())


def _scaled_k(order: float, x: Array, elsewhere: Array) -> Array:
    """Computes `exp(x) · K(x)` by integration near 1, where SciPy's series cancel.

    The trapezoid rule is applied to `∫ exp(-x (cosh t - 1)) cosh(order · t) dt` from 0, whose terms
    are all positive.
    """
    steps = np.arange(44, 0, -1) * _STEP
    terms = (np.exp(-2 * np.sinh(t / 2) ** 2 * x) * np.cosh(order * t) for t in steps)
    return np.where((x > 0.05) & (x < 8), _STEP * (sum(terms) + 0.5), elsewhere)


@op("special.", out=True)
def modified_bessel_k0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes K₀, the modified Bessel function of the second kind and order 0.

    It is +inf at 0, and NaN below 0.
    """
    x = as_wide_floating(input)
    return _modified_bessel_k0(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _modified_bessel_k0(x: Array) -> Array:
    return np.asarray(_scaled_modified_bessel_k0.body(x) * np.exp(-x))


@op("special.", out=True)
def modified_bessel_k1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes K₁, the modified Bessel function of the second kind and order 1.

    It is +inf at 0, and NaN below 0.
    """
    x = as_wide_floating(input)
    return _modified_bessel_k1(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _modified_bessel_k1(x: Array) -> Array:
    return np.asarray(_scaled_modified_bessel_k1.body(x) * np.exp(-x))


@op("special.", out=True)
def scaled_modified_bessel_k0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `exp(x) · K₀(x)`, which never underflows."""
    x = as_wide_floating(input)
    return _scaled_modified_bessel_k0(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _scaled_modified_bessel_k0(x: Array) -> Array:
    harmonic = np.cumsum(1 / np.arange(1, 6))
    rest = sum(h * ((x / 2) ** k / math.factorial(k)) ** 2 for k, h in enumerate(harmonic, 1))
    series = (math.log(2) - np.euler_gamma - np.log(x)) * _i0_series(x) + rest
    return _scaled_k(0, x, np.where(x < 1, series * np.exp(x), scipy.special.k0e(x)))


@op("special.", out=True)
def scaled_modified_bessel_k1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `exp(x) · K₁(x)`, which never underflows."""
    x = as_wide_floating(input)
    return _scaled_modified_bessel_k1(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _scaled_modified_bessel_k1(x: Array) -> Array:
    is_near_pole = (x > 0) & (x < 1e-300)  # Here SciPy's x / 2 may underflow.
    return _scaled_k(1, x, np.where(is_near_pole, 1 / x, scipy.special.k1e(x)))


def _hankel(order: int, x: Array) -> Array:
    """Computes J + iY as a slowly varying factor times `exp(ix)`.

    SciPy's J and Y round x - π/4, which loses the phase.
    """
    m = 4 * order**2
    series = 1 + 1j * ((m - 1) / 8 / x) - (m - 1) * (m - 9) / 128 / x / x
    far = series * (1 - 1j) * (-1j) ** order * (1 / np.sqrt(np.pi) / np.sqrt(x))
    return np.asarray(np.where(x > 1e6, far, scipy.special.hankel1e(order, x)) * np.exp(1j * x))


@op("special.", out=True)
def bessel_j0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes J₀, the Bessel function of the first kind and order 0."""
    x = as_wide_floating(input)
    return _bessel_j0(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _bessel_j0(x: Array) -> Array:
    return np.where(np.abs(x) > _HANKEL_THRESHOLD, _hankel(0, np.abs(x)).real, scipy.special.j0(x))


@op("special.", out=True)
def bessel_j1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes J₁, the Bessel function of the first kind and order 1."""
    x = as_wide_floating(input)
    return _bessel_j1(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _bessel_j1(x: Array) -> Array:
    waves = np.sign(x) * _hankel(1, np.abs(x)).real
    return np.where(np.abs(x) > _HANKEL_THRESHOLD, waves, scipy.special.j1(x))


@op("special.", out=True)
def bessel_y0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes Y₀, the Bessel function of the second kind and order 0.

    It is -inf at 0, and NaN below 0.
    """
    x = as_wide_floating(input)
    return _bessel_y0(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _bessel_y0(x: Array) -> Array:
    return np.where(x > _HANKEL_THRESHOLD, _hankel(0, x).imag, scipy.special.y0(x))


@op("special.", out=True)
def bessel_y1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes Y₁, the Bessel function of the second kind and order 1.

    It is -inf at 0, and NaN below 0.
    """
    x = as_wide_floating(input)
    return _bessel_y1(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _bessel_y1(x: Array) -> Array:
    return np.where(x > _HANKEL_THRESHOLD, _hankel(1, x).imag, scipy.special.y1(x))


@op("special.", out=True)
def spherical_bessel_j0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `sin(x) / x`: 1 at 0, and 0 at the infinities."""
    x = as_wide_floating(input)
    return _spherical_bessel_j0(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _spherical_bessel_j0(x: Array) -> Array:
    return np.select([x == 0, np.isinf(x)], [1, 0], np.sin(x) / x)


@op("special.", out=True)
def airy_ai(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the Airy function Ai, the solution of `y'' = x · y` that decays for positive x.

    It is NaN at both infinities.
    """
    x = as_wide_floating(input)
    return _airy_ai(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE)
def _airy_ai(x: Array) -> Array:
    # SciPy fails just beyond a million, where the leading asymptotic term is enough.
    wave = np.sin(2 / 3 * (-x) ** 1.5 + np.pi / 4) / np.sqrt(np.pi * np.sqrt(-x))
    zeta = 2 / 3 * x**1.5
    scaled = _scaled_k(1 / 3, zeta, scipy.special.kve(1 / 3, zeta))
    decay = np.sqrt(x / 3) / np.pi * scaled * np.exp(-zeta)  # Above 1, SciPy's series cancels.
    regions = [np.isinf(x), x > 1e6, x > 1, x < -1e6]
    return np.select(regions, [np.nan, 0, decay, wave], scipy.special.airy(x)[0])
