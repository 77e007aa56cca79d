"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from refflow.core import dtypes
from refflow.core.dtypes import Number
from refflow.core.layout import Shape
from refflow.core.op import op
from refflow.core.primitive import Kind, Primitive, fused, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.elementary import logistic
from refflow.ops.rules.deferred import scipy
from refflow.ops.rules.dims import (
    wrap_dims,
)
from refflow.ops.rules.layouts import (
    elementwise,
    fresh,
)
from refflow.ops.rules.operands import (
    FLOATS,
    REALS,
    require,
)


@op(method=True, inplace=True, aliases=["relu_", "nn.functional.relu_"])
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`. NaN stays NaN, and the gradient at 0 is 0."""
    if input.dtype is dtypes.bool:
        raise RuntimeError("input must be a number, not bool")
    require(input.dtype, REALS)
    return _relu(elementwise(input), input)


@fused
def _relu_backward(grad: Tensor, result: Tensor) -> Tensor:
    return grad.where(~(result <= 0), 0)


@primitive(Kind.SELECTS, x=lambda grad, result: _relu_backward(grad, result))
def _relu(x: Array) -> Array:
    return np.maximum(x, 0)


@op("nn.functional.relu")
def functional_relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu`, optionally in place."""
    return input.relu_() if inplace else input.relu()


@op("nn.functional.")
def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    """`x · Φ(x)`, where Φ is the normal distribution function, or its "tanh" approximation."""
    require(input.dtype, FLOATS)
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return (_gelu if approximate == "none" else _gelu_tanh)(elementwise(input), input)


def _gelu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    x = x.to(dtypes.accumulator(x.dtype))
    density = (-x * x / 2).exp() / math.sqrt(2 * math.pi)
    return grad * ((-x / math.sqrt(2)).erfc() / 2 + x * density)


@primitive(Kind.POINTWISE, x=_gelu_gradient)
def _gelu(x: Array) -> Array:
    return x * scipy.special.ndtr(x)


# (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits in the lower tail.
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh_gradient(grad: Tensor, x: Tensor) -> Tensor:
    x = x.to(dtypes.accumulator(x.dtype))
    inner = _GELU_SCALE * (x + _GELU_CUBIC * x**3)
    slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x**2)
    return grad * inner.sigmoid() * (1 + x * (-inner).sigmoid() * slope)


@primitive(Kind.POINTWISE, x=_gelu_tanh_gradient)
def _gelu_tanh(x: Array) -> Array:
    return x * logistic(_GELU_SCALE * (x + _GELU_CUBIC * x**3))


@op("nn.functional.", out=True)
def softplus(input: Tensor, beta: Number = 1, threshold: Number = 20) -> Tensor:
    """`log(1 + exp(beta · x)) / beta`, but `x` itself where `beta · x` exceeds `threshold`."""
    require(input.dtype, FLOATS)
    return _softplus(elementwise(input), input, beta=beta, threshold=threshold)


def _softplus_gradient(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x.to(dtypes.accumulator(x.dtype)) * beta
    return grad.where(scaled > threshold, grad * scaled.sigmoid())


@primitive(Kind.POINTWISE, x=_softplus_gradient)
def _softplus(x: Array, *, beta: float, threshold: float) -> Array:
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


@op("nn.functional.", out=True)
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, with all its digits in both tails. The result is contiguous."""
    require(input.dtype, FLOATS)
    return _logsigmoid(fresh(input, input.shape), input)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad * (-x).sigmoid())
def _logsigmoid(x: Array) -> Array:
    return -np.logaddexp(0, -x)


def _normalised(function: Primitive, input: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    x = input.to(dtype or input.dtype)
    require(x.dtype, FLOATS)
    return function(fresh(x, x.shape), x, dims=wrap_dims(dim, x))


@op(method=True, out=True, aliases=["special.softmax"])
def softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """`exp(x) / Σ exp(x)` along `dim`, contiguous. A row with +inf, or only -inf, is all NaN."""
    return _normalised(_softmax, input, dim, dtype)


@fused
def _softmax_backward(grad: Tensor, result: Tensor, *, dims: Shape) -> Tensor:
    return result * (grad - (grad * result).sum(dims, keepdim=True))


@primitive(Kind.REDUCES, x=lambda grad, result, dims: _softmax_backward(grad, result, dims=dims))
def _softmax(x: Array, *, dims: Shape) -> Array:
    weights = np.exp(x - x.max(dims, keepdims=True))
    return weights / weights.sum(dims, keepdims=True)


@op(method=True, out=True, aliases=["special.log_softmax"])
def log_softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """`x - log Σ exp(x)` along `dim`: the logarithm of `softmax`, without its underflow."""
    return _normalised(_log_softmax, input, dim, dtype)


@fused
def _log_softmax_backward(grad: Tensor, result: Tensor, *, dims: Shape) -> Tensor:
    return grad - result.exp() * grad.sum(dims, keepdim=True)


@primitive(
    Kind.REDUCES, x=lambda grad, result, dims: _log_softmax_backward(grad, result, dims=dims)
)
def _log_softmax(x: Array, *, dims: Shape) -> Array:
    shifted = x - x.max(dims, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dims, keepdims=True))


def _implicit_dim(dim: int | None, x: Tensor) -> int:
    """Without a dim, the first; or the second where the first looks like a batch."""
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


@op("nn.functional.softmax")
def functional_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """`softmax`, which guesses `dim` if it must."""
    return softmax(input, _implicit_dim(dim, input), dtype)


@op("nn.functional.log_softmax")
def functional_log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """`log_softmax`, which guesses `dim` if it must."""
    return log_softmax(input, _implicit_dim(dim, input), dtype)
