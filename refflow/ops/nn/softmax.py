"""Softmax and its variants, which turn scores into probabilities along a dim."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Primitive, Rounding, decomposition, primitive
from refflow.core.messages import warn
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.ops.rules.batching import ALONG_DIMS
from refflow.ops.rules.dims import wrap_dims
from refflow.ops.rules.operands import FLOATS, require
from refflow.ops.rules.result_meta import contiguous_like, dense_like


def _normalised(function: Primitive, input: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    x = input if dtype is None else input.to(dtype)
    require(x.dtype, FLOATS)
    return function(contiguous_like(x, x.shape), x, dims=wrap_dims(dim, x))


@op(method=True, out=Out.EXACT, aliases=["special.softmax"])
def softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """Computes `exp(x) / Σ exp(x)` along `dim`.

    The result is contiguous. A row that contains +inf, or only -inf, is all NaN.

    >>> refflow.tensor([1.0, 2.0, 3.0]).softmax(0)
    tensor([0.0900, 0.2447, 0.6652])
    """
    return _normalised(_softmax, input, dim, dtype)


@decomposition(lambda grad, result, dims: dense_like(result))
def _softmax_backward(grad: Tensor, result: Tensor, *, dims: Shape) -> Tensor:
    return result * (grad - (grad * result).sum(dims, keepdim=True))


@primitive(
    Rounding.REDUCTION, x=lambda grad, result, dims: _softmax_backward(grad, result, dims=dims)
)
def _softmax(x: Array, *, dims: Shape) -> Array:
    weights = np.exp(x - x.max(dims, keepdims=True))
    return weights / weights.sum(dims, keepdims=True)


@op(method=True, out=Out.EXACT, aliases=["special.log_softmax"])
def log_softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """Computes `x - log Σ exp(x)` along `dim`, which is `log(softmax(x))` made stable.

    >>> refflow.tensor([0.0, 200.0]).log_softmax(0)
    tensor([-200.,    0.])
    """
    return _normalised(_log_softmax, input, dim, dtype)


@decomposition(lambda grad, result, dims: dense_like(result))
def _log_softmax_backward(grad: Tensor, result: Tensor, *, dims: Shape) -> Tensor:
    return grad - result.exp() * grad.sum(dims, keepdim=True)


@primitive(
    Rounding.REDUCTION, x=lambda grad, result, dims: _log_softmax_backward(grad, result, dims=dims)
)
def _log_softmax(x: Array, *, dims: Shape) -> Array:
    shifted = x - x.max(dims, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dims, keepdims=True))


def _implicit_dim(dim: int | None, x: Tensor) -> int:
    """Guesses a missing dim as PyTorch does: dim 0 for 0, 1 or 3 dims, and otherwise dim 1."""
    if dim is None:
        dim = int(x.ndim not in (0, 1, 3))
        warn(f"softmax was given no dim, and guesses dim={dim} for shape {tuple(x.shape)}")
    return dim


@op("nn.functional.softmax")
def functional_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Computes `exp(x) / Σ exp(x)` along `dim`. Without `dim`, it guesses one and warns."""
    return softmax(input, _implicit_dim(dim, input), dtype)


@op("nn.functional.log_softmax")
def functional_log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Computes `x - log Σ exp(x)` along `dim`. Without `dim`, it guesses one and warns."""
    return log_softmax(input, _implicit_dim(dim, input), dtype)


@op("nn.functional.")
def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Computes `softmax` of `-input`."""
    return softmax(-input, _implicit_dim(dim, input), dtype)


@op("nn.functional.")
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """Draws a differentiable sample of the classes along `dim`: `softmax((logits + g) / tau)`.

    `g` is Gumbel noise. With `hard` the values are one-hot, but the gradient is still that of the
    soft sample. `eps` is ignored.
    """
    if eps != 1e-10:
        warn("gumbel_softmax(): eps has no effect")
    noise = -logits.new_empty(logits.shape).exponential_().log()
    soft = softmax((logits + noise) / tau, dim)
    if not hard:
        return soft
    one_hot = soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return one_hot + (soft - soft.detach())


ALONG_DIMS.update([_softmax_backward, _log_softmax_backward])
