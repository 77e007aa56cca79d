"""Bessel's and Airy's functions of real numbers. Integers and bools become floats.

As in PyTorch, only `i0`, `i1` and their scaled forms have gradients and take 16-bit floats.
"""

from __future__ import annotations

import numpy as np

from refflow.core import dtypes
from refflow.core.op import op
from refflow.core.primitive import Kind, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.deferred import scipy
from refflow.ops.rules.layouts import (
    elementwise,
)
from refflow.ops.rules.operands import (
    REALS,
    as_floating,
    as_wide_floating,
)


@op(method=True, inplace=True, out=True, aliases=["i0_", "special.i0"])
def i0(input: Tensor) -> Tensor:
    """I₀, the modified Bessel function of the first kind and order 0."""
    x = as_floating(input, REALS)
    return _i0(elementwise(x), x)


def _unscaled(scaled: Array, x: Array) -> Array:
    """`scaled · exp(|x|)`, in two halves: the exponential alone overflows before the product."""
    half = np.exp(np.abs(x) / 2)
    return scaled * half * half


@primitive(Kind.POINTWISE, x=lambda grad, x: grad * i1(x))
def _i0(x: Array) -> Array:
    return _unscaled(scipy.special.i0e(x), x)


@op("special.", out=True)
def i0e(input: Tensor) -> Tensor:
    """`exp(-|x|) · I₀(x)`, which never overflows."""
    x = as_floating(input, REALS)
    return _i0e(elementwise(x), x)


@primitive(Kind.POINTWISE, x=lambda grad, x, result: grad * (i1e(x) - x.sign() * result))
def _i0e(x: Array) -> Array:
    return scipy.special.i0e(x)


def _over(values: Tensor, x: Tensor) -> Tensor:
    """`values / x` for a function of order 1, which starts as `x / 2`."""
    is_small = x.abs() < dtypes.finfo(x.dtype).tiny
    return (values / x.where(~is_small, 1)).where(~is_small, 0.5)


@op("special.", out=True)
def i1(input: Tensor) -> Tensor:
    """I₁, the modified Bessel function of the first kind and order 1."""
    x = as_floating(input, REALS)
    return _i1(elementwise(x), x)


@primitive(Kind.POINTWISE, x=lambda grad, x, result: grad * (i0(x) - _over(result, x)))
def _i1(x: Array) -> Array:
    return _unscaled(scipy.special.i1e(x), x)


@op("special.", out=True)
def i1e(input: Tensor) -> Tensor:
    """`exp(-|x|) · I₁(x)`, which never overflows."""
    x = as_floating(input, REALS)
    return _i1e(elementwise(x), x)


@primitive(
    Kind.POINTWISE, x=lambda grad, x, result: grad * (i0e(x) - x.sign() * result - _over(result, x))
)
def _i1e(x: Array) -> Array:
    return scipy.special.i1e(x)


@op("special.", out=True)
def modified_bessel_i0(input: Tensor) -> Tensor:
    """`i0`, without a gradient."""
    return i0(as_wide_floating(input).detach())


@op("special.", out=True)
def modified_bessel_i1(input: Tensor) -> Tensor:
    """`i1`, without a gradient."""
    return i1(as_wide_floating(input).detach())


@op("special.", out=True)
def modified_bessel_k0(input: Tensor) -> Tensor:
    """K₀, the modified Bessel function of the second kind: +inf at 0, NaN below."""
    x = as_wide_floating(input)
    return _modified_bessel_k0(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _modified_bessel_k0(x: Array) -> Array:
    return scipy.special.k0(x)


@op("special.", out=True)
def modified_bessel_k1(input: Tensor) -> Tensor:
    """K₁, the modified Bessel function of the second kind: +inf at 0, NaN below."""
    x = as_wide_floating(input)
    return _modified_bessel_k1(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _modified_bessel_k1(x: Array) -> Array:
    return scipy.special.k1(x)


@op("special.", out=True)
def scaled_modified_bessel_k0(input: Tensor) -> Tensor:
    """`exp(x) · K₀(x)`, which never underflows."""
    x = as_wide_floating(input)
    return _scaled_modified_bessel_k0(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _scaled_modified_bessel_k0(x: Array) -> Array:
    return scipy.special.k0e(x)


@op("special.", out=True)
def scaled_modified_bessel_k1(input: Tensor) -> Tensor:
    """`exp(x) · K₁(x)`, which never underflows."""
    x = as_wide_floating(input)
    return _scaled_modified_bessel_k1(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _scaled_modified_bessel_k1(x: Array) -> Array:
    return scipy.special.k1e(x)


@op("special.", out=True)
def bessel_j0(input: Tensor) -> Tensor:
    """J₀, the Bessel function of the first kind and order 0."""
    x = as_wide_floating(input)
    return _bessel_j0(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _bessel_j0(x: Array) -> Array:
    return scipy.special.j0(x)


@op("special.", out=True)
def bessel_j1(input: Tensor) -> Tensor:
    """J₁, the Bessel function of the first kind and order 1."""
    x = as_wide_floating(input)
    return _bessel_j1(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _bessel_j1(x: Array) -> Array:
    return scipy.special.j1(x)


@op("special.", out=True)
def bessel_y0(input: Tensor) -> Tensor:
    """Y₀, the Bessel function of the second kind and order 0: -inf at 0, NaN below."""
    x = as_wide_floating(input)
    return _bessel_y0(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _bessel_y0(x: Array) -> Array:
    return scipy.special.y0(x)


@op("special.", out=True)
def bessel_y1(input: Tensor) -> Tensor:
    """Y₁, the Bessel function of the second kind and order 1: -inf at 0, NaN below."""
    x = as_wide_floating(input)
    return _bessel_y1(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _bessel_y1(x: Array) -> Array:
    return scipy.special.y1(x)


@op("special.", out=True)
def spherical_bessel_j0(input: Tensor) -> Tensor:
    """`sin(x) / x`: 1 at 0, and 0 at the infinities."""
    x = as_wide_floating(input)
    return _spherical_bessel_j0(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _spherical_bessel_j0(x: Array) -> Array:
    return np.select([x == 0, np.isinf(x)], [1, 0], np.sin(x) / x)


@op("special.", out=True)
def airy_ai(input: Tensor) -> Tensor:
    """Ai, the solution of `y'' = x · y` that dies away above 0. NaN at the infinities."""
    x = as_wide_floating(input)
    return _airy_ai(elementwise(x), x)


@primitive(Kind.POINTWISE)
def _airy_ai(x: Array) -> Array:
    # SciPy gives up just beyond a million, where the leading term of the asymptote suffices.
    wave = np.sin(2 / 3 * (-x) ** 1.5 + np.pi / 4) / np.sqrt(np.pi * np.sqrt(-x))
    return np.select([np.isinf(x), x > 1e6, x < -1e6], [np.nan, 0, wave], scipy.special.airy(x)[0])
