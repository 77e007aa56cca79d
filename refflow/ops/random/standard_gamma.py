"""Sampling from the gamma distribution, with a gradient for its shape parameter."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Effect, Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.random import Generator, generator_for
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.random.distributions import numpy_source
from refflow.ops.rules.operands import FLOATS, require
from refflow.ops.rules.result_meta import contiguous_like, elementwise


@op()
def _standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from gamma distributions with the shape parameters in `input` and rate 1.

    No draw is below the smallest normal float. The gradient is that of the quantile function at the
    drawn probability. A seed does not give PyTorch's values.
    """
    require(input.dtype, FLOATS)
    least, generator = dtypes.finfo(input.dtype).tiny, generator_for(input._meta, generator)
    return _gamma_draws(
        contiguous_like(input, input.shape), input, least=least, generator=generator
    )


def _pathwise_gradient(grad: Tensor, a: Tensor, result: Tensor) -> Tensor:
    return grad * _gamma_derivative(elementwise(result), a, result)


@primitive(Rounding.EXACT, effect=Effect.RANDOM, a=_pathwise_gradient)
def _gamma_draws(a: Array, *, least: float, generator: Generator) -> Array:
    return np.maximum(numpy_source(generator).standard_gamma(np.maximum(a, 0.0)), least)


def _no_second_derivative() -> Tensor:
    raise NotImplementedError("a draw from the gamma distribution has no second derivative")


@primitive(Rounding.POINTWISE, a=_no_second_derivative, x=_no_second_derivative)
def _gamma_derivative(a: Array, x: Array) -> Array:
    """Computes dx/da at a fixed probability P(a, x), which is -(∂P/∂a) / density.

    ∂P/∂a has no closed form. But the logarithm of the smaller tail is so smooth in `a` that a
    fourth-order finite difference gives about ten digits.
    """
    lower = scipy.special.gammainc(a, x) < 0.5

    def log_tail(shape: Array) -> Array:
        return np.log(
            np.where(lower, scipy.special.gammainc(shape, x), scipy.special.gammaincc(shape, x))
        )

    h = 1e-3 * np.minimum(a, np.sqrt(a))
    near, far = (log_tail(a + step) - log_tail(a - step) for step in (h, 2 * h))
    log_density = scipy.special.xlogy(a - 1, x) - x - scipy.special.gammaln(a)
    return np.where(lower, -1, 1) * (8 * near - far) / (12 * h) * np.exp(log_tail(a) - log_density)
