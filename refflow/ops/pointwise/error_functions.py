"""The error function and the normal distribution, of real numbers. Integers become floats."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import REALS, as_floating, as_wide_floating
from refflow.ops.rules.result_meta import elementwise

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # The derivative of erf at 0.
_LOG_PEAK = -math.log(2 * math.pi) / 2  # The logarithm of the normal density at 0.


@op(method=True, inplace=True, out=True, aliases=["erf_", "special.erf"])
def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the error function, the integral of `2/√π · exp(-t²)` from 0 to `input`.

    >>> refflow.tensor([0.0, 1.0]).erf()
    tensor([0.0000, 0.8427])
    """
    x = as_floating(input, REALS)
    return _erf(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * _ERF_SLOPE * (-x * x).exp())
def _erf(x: Array) -> Array:
    return scipy.special.erf(x)


@op(method=True, inplace=True, out=True, aliases=["erfc_", "special.erfc"])
def erfc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `1 - erf(input)`, and stays accurate far into the upper tail."""
    x = as_floating(input, REALS)
    return _erfc(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * -_ERF_SLOPE * (-x * x).exp())
def _erfc(x: Array) -> Array:
    return scipy.special.erfc(x)


@op(method=True, inplace=True, out=True, aliases=["special.erfinv"])
def erfinv(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the inverse of `erf`. It is infinite at ±1, and NaN outside [-1, 1]."""
    x = as_floating(input, REALS)
    return _erfinv(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * (x.erfinv() ** 2).exp() / _ERF_SLOPE)
def _erfinv(x: Array) -> Array:
    return scipy.special.erfinv(x)


@op("special.", out=True)
def erfcx(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `exp(x²) · erfc(x)`, which decays only like 1/x where `erfc` underflows."""
    x = as_wide_floating(input)
    return _erfcx(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x, result: grad * (2 * x * result - _ERF_SLOPE))
def _erfcx(x: Array) -> Array:
    # Near 0 the definition is several ulp more accurate than SciPy's table.
    return np.where(np.abs(x) < 0.5, np.exp(x * x) * scipy.special.erfc(x), scipy.special.erfcx(x))


@op("special.", out=True)
def ndtr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes Φ, the standard normal distribution function.

    It stays accurate in the lower tail.
    """
    x = as_floating(input, REALS)
    return _ndtr(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * (_LOG_PEAK - x * x / 2).exp())
def _ndtr(x: Array) -> Array:
    return scipy.special.ndtr(x)


@op("special.", out=True)
def log_ndtr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `log(ndtr(input))`, accurately in both tails."""
    x = as_wide_floating(input)
    return _log_ndtr(elementwise(x, out=out), x)


def _log_ndtr_gradient(grad: Tensor, x: Tensor, result: Tensor) -> Tensor:
    """Divides the density by Φ. Below 0 both underflow, so `erfcx` supplies their ratio."""
    lower = math.sqrt(2 / math.pi) / erfcx(x.where(x < 0, 0) / -math.sqrt(2))
    upper = (_LOG_PEAK - x * x / 2 - result).where(~(x < 0), 0).exp()
    return grad * lower.where(x < 0, upper)


@primitive(Rounding.POINTWISE, x=_log_ndtr_gradient)
def _log_ndtr(x: Array) -> Array:
    return scipy.special.log_ndtr(x)


@op("special.", out=True)
def ndtri(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the inverse of `ndtr`. It is infinite at 0 and 1, and NaN outside [0, 1]."""
    x = as_wide_floating(input)
    return _ndtri(elementwise(x, out=out), x)


@primitive(
    Rounding.POINTWISE, x=lambda grad, result: grad * (result * result / 2 - _LOG_PEAK).exp()
)
def _ndtri(x: Array) -> Array:
    return scipy.special.ndtri(x)
