"""Sampling from the gamma and Dirichlet distributions, with gradients for their parameters."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Effect, Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.random import Generator, generator_for
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.random.distributions import numpy_source
from refflow.ops.rules.operands import FLOATS, require, widened
from refflow.ops.rules.result_meta import contiguous_like, elementwise

_LEAST_LOG = -600.0  # Below this, a draw is too near to underflow to be differentiated itself.


@op()
def _standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from gamma distributions with the shape parameters in `input` and rate 1.

    No draw is below the smallest normal float. The gradient is that of the quantile function at the
    drawn probability.
    """
    require(input.dtype, FLOATS)
    draws = log_gamma_draws(input, generator).exp().to(input.dtype)
    return draws.clamp(min=dtypes.finfo(input.dtype).tiny)


def log_gamma_draws(shapes: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws the logarithms of gamma variates in float64. They are finite for any small shape."""
    result = contiguous_like(shapes, shapes.shape, dtypes.float64)
    return _log_gamma_draws(result, widened(shapes), generator=generator_for(result, generator))


def _pathwise_gradient(grad: Tensor, a: Tensor, result: Tensor) -> Tensor:
    return grad * _log_gamma_derivative(elementwise(result), a.double(), result)


@primitive(Rounding.EXACT, effect=Effect.RANDOM, a=_pathwise_gradient)
def _log_gamma_draws(a: Array, *, generator: Generator) -> Array:
    """For `a` below 1, a draw of Gamma(a) is one of Gamma(a + 1) times U^(1/a)."""
    is_small, shapes = a < 1, np.maximum(a, 0).astype(np.float64)
    if generator.device.type != "cpu":  # A GPU's stream need not be PyTorch's, so this is quicker.
        source = numpy_source(generator)
        shrink = np.where(is_small, source.standard_exponential(a.shape) / shapes, 0)
        return np.asarray(np.log(source.standard_gamma(shapes + is_small)) - shrink)
    excess = (a + is_small) - np.float32(1 / 3)  # PyTorch rounds this in the dtype of `a`.
    logs = np.where(np.isnan(a), np.nan, -np.inf)
    for at in np.flatnonzero(a > 0):
        log_u = math.log(1 - generator.next_uniform()) if is_small.flat[at] else 0
        draw = _marsaglia_tsang(float(excess.flat[at]), generator)
        logs.flat[at] = math.log(draw) + log_u / shapes.flat[at]
    return logs


def _marsaglia_tsang(d: float, generator: Generator) -> float:
    """Draws from Gamma(d + 1/3) by rejecting some of the cubes of a shifted normal variate."""
    while True:
        x = generator.next_normal()
        root = 1 + x / math.sqrt(9 * d)
        if root > 0:
            v, u = root * root * root, 1 - generator.next_uniform()
            if u < 1 - 0.0331 * x**4 or math.log(u) < x * x / 2 + d * (1 - v + math.log(v)):
                return d * v


@op()
def _sample_dirichlet(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from Dirichlet distributions, whose concentrations lie along the last dim of `input`.

    No share is 0 or 1. Each moves with its own concentration as the quantile of its marginal beta
    distribution does, and the others make room in proportion.
    """
    require(input.dtype, FLOATS)
    limits, a = dtypes.finfo(input.dtype), input.double()
    shares = log_gamma_draws(a.detach(), generator).softmax(-1).to(input.dtype)
    shares = shares.clamp(limits.tiny, 1 - limits.eps / 2)
    return _dirichlet_shares(elementwise(shares), input, shares)


def _dirichlet_gradient(grad: Tensor, a: Tensor, shares: Tensor) -> Tensor:
    slopes = _dirichlet_grad(shares.double(), a.double(), a.double().sum(-1, keepdim=True))
    return slopes * (grad - (shares * grad).sum(-1, keepdim=True))


@primitive(Rounding.SELECTION, a=_dirichlet_gradient)
def _dirichlet_shares(a: Array, shares: Array) -> Array:
    return shares


def _dirichlet_grad(x: Tensor, alpha: Tensor, total: Tensor) -> Tensor:
    """Computes dx/dα at a fixed quantile of Beta(α, total - α), divided by 1 - x."""
    return _beta_derivative(elementwise(x, alpha, total), alpha, total - alpha, x)


def _no_second_derivative() -> Tensor:
    raise NotImplementedError("a gamma or Dirichlet draw has no second derivative")


@primitive(Rounding.POINTWISE, a=_no_second_derivative, log_x=_no_second_derivative)
def _log_gamma_derivative(a: Array, log_x: Array) -> Array:
    special, x = scipy.special, np.exp(log_x)
    log_density = a * log_x - x - special.gammaln(a)  # This is the density of log x.
    slope = _quantile_slope(
        lambda a: (special.gammainc(a, x), special.gammaincc(a, x)), a, log_density
    )
    return np.where(log_x < _LEAST_LOG, (special.digamma(a + 1) - log_x) / a, slope)


@primitive(Rounding.POINTWISE, gradients=_no_second_derivative)
def _beta_derivative(a: Array, b: Array, x: Array) -> Array:
    special = scipy.special
    log_density = (a - 1) * np.log(x) + b * np.log1p(-x) - special.betaln(a, b)  # Times 1 - x.
    slope = _quantile_slope(
        lambda a: (special.betainc(a, b, x), special.betaincc(a, b, x)), a, log_density
    )
    return np.where(b == 0, 0, slope)


def _quantile_slope(
    tails: Callable[[Array], tuple[Array, Array]], a: Array, log_density: Array
) -> Array:
    """Computes dx/da at a fixed lower tail P(a, x), which is -(∂P/∂a) / density.

    ∂P/∂a has no closed form. But the logarithm of the smaller tail is so smooth in `a` that a
    fourth-order finite difference gives about ten digits.
    """
    lower = tails(a)[0] < 0.5

    def log_tail(shape: Array) -> Array:
        return np.log(np.where(lower, *tails(shape)))

    h = 1e-3 * np.minimum(a, np.sqrt(a))
    near, far = (log_tail(a + step) - log_tail(a - step) for step in (h, 2 * h))
    return np.where(lower, -1, 1) * (8 * near - far) / (12 * h) * np.exp(log_tail(a) - log_density)
