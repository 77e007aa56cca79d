"""Layer normalization and RMS normalization."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.nn.images import in_format
from refflow.ops.nn.normalization.batch_norm import (
    check_parameters,
    parameter_dtype,
    parameter_gradient_meta,
    widened_parameters,
)
from refflow.ops.rules.batching import batching_rule, for_each_sample, with_rank
from refflow.ops.rules.dims import as_tuple, reduced_numel
from refflow.ops.rules.kernels import widened_for
from refflow.ops.rules.operands import COMPLEX, FLOATS, require, to_dtype, widened
from refflow.ops.rules.result_meta import (
    CONTIGUOUS,
    dense_like,
    pointwise_result,
    suggest_memory_format,
)


@op("nn.functional.layer_norm")
def functional_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises over the last dims: `(input - mean) / sqrt(var + eps) * weight + bias`.

    Those dims and the parameters must have `normalized_shape`. The variance is the biased one. A
    16-bit input may have float32 parameters. The result is contiguous.

    >>> F.layer_norm(refflow.tensor([1.0, 2.0, 3.0]), [3])
    tensor([-1.2247,  0.0000,  1.2247])
    """
    dims = _last_dims(input, normalized_shape)
    check_parameters(input, tuple(normalized_shape), weight=weight, bias=bias)
    x = widened_for(_layer_norm, input)
    weight, bias = widened_parameters(x, weight, bias)
    y = _layer_norm(dense_like(x, format=CONTIGUOUS), x, weight, bias, dims=dims, eps=eps)
    return to_dtype(y, input.dtype)


@op()
def layer_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """Applies `nn.functional.layer_norm`. `cudnn_enable` is ignored."""
    return functional_layer_norm(input, as_tuple(normalized_shape), weight, bias, eps)


@op()
def native_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Applies `layer_norm`, and also returns the detached mean and `1 / sqrt(var + eps)`."""
    y = functional_layer_norm(input, normalized_shape, weight, bias, eps)
    mean, scale = mean_and_inverse_std(
        widened(input.detach()), _last_dims(input, normalized_shape), eps
    )
    dtype = parameter_dtype(input, weight, bias)
    return y, in_format(mean.to(dtype)), in_format(scale.to(dtype))


def _last_dims(x: Tensor, shape: Sequence[int]) -> Shape:
    if not shape or x._desc.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(
            f"normalized_shape {tuple(shape)} must be one or more of the last sizes of input, "
            f"which has shape {tuple(x.shape)}"
        )
    return tuple(range(x.ndim - len(shape), x.ndim))


def mean_and_inverse_std(x: Tensor, dims: Shape, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the mean, which is 0 for an empty row, and `1 / sqrt(var + eps)`."""
    mean = x.sum(dims, keepdim=True) / max(reduced_numel(x.shape, dims), 1)
    return mean, ((x - mean).square().mean(dims, keepdim=True) + eps).rsqrt()


def _over_samples(x: Tensor, dims: Shape) -> Tensor:
    """Sums over the dims before `dims`, of which there may be none."""
    return x.reshape(math.prod(x.shape[: dims[0]]), *x.shape[dims[0] :]).sum(0)


def gradient_metas(
    x: Tensor, weight: Tensor | None, shape: Shape, parameters: int
) -> tuple[TensorMeta, ...]:
    """Describes the gradients of the input and of `parameters` parameters of one shape."""
    return dense_like(x, format=CONTIGUOUS), *[
        parameter_gradient_meta(x, weight, shape)
    ] * parameters


@decomposition(
    lambda grad, x, weight, dims, eps: gradient_metas(x, weight, x._desc.shape[dims[0] :], 2)
)
def _layer_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, *, dims: Shape, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the input, the weight and the bias."""
    grad, x = widened(grad), widened(x)
    mean, scale = mean_and_inverse_std(x, dims, eps)
    normalised = (x - mean) * scale
    weighted = grad if weight is None else grad * weight
    # The statistics depend on `x`, and cancel any shift or scaling of it.
    shift = weighted.mean(dims, keepdim=True)
    stretch = (weighted * normalised).mean(dims, keepdim=True)
    grad_weight, grad_bias = _over_samples(grad * normalised, dims), _over_samples(grad, dims)
    return (weighted - shift - normalised * stretch) * scale, grad_weight, grad_bias


@primitive(
    Rounding.REDUCTION,
    gradients=lambda grad, x, weight, dims, eps: _layer_norm_backward(
        grad, x, weight, dims=dims, eps=eps
    ),
)
def _layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, dims: Shape, eps: float
) -> Array:
    deviation = x - x.mean(dims, keepdims=True)
    y = deviation / np.sqrt((deviation**2).mean(dims, keepdims=True) + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


@batching_rule(_layer_norm)
def _batched_layer_norm(
    result: TensorMeta, x: Tensor, weight: Any, bias: Any, dims: Shape, eps: float
) -> Tensor:
    x, dims = for_each_sample(x, result.shape[0]), tuple(dim + (dim >= 0) for dim in dims)
    if all(each is None or len(each) == 1 for each in (weight, bias)):
        shared = [None if each is None else each[0] for each in (weight, bias)]
        return _layer_norm(result, x, *shared, dims=dims, eps=eps)
    y = _layer_norm(result, x, None, None, dims=dims, eps=eps)
    y = y if weight is None else y * with_rank(weight, y.ndim)
    return (y if bias is None else y + with_rank(bias, y.ndim)).to(result.dtype)


@op(aliases=["nn.functional.rms_norm"])
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Normalises over the last dims: `input / sqrt(mean(input²) + eps) * weight`.

    The result has the dtype of `input`. `eps` defaults to that dtype's machine epsilon, or to that
    of float32 for 16-bit floats.
    """
    if input.ndim < len(normalized_shape):
        raise ValueError(
            f"normalized_shape {tuple(normalized_shape)} has more dims than input, "
            f"which has shape {tuple(input.shape)}"
        )
    dims = _last_dims(input, normalized_shape)
    if weight is not None and weight.shape != tuple(normalized_shape):
        raise RuntimeError(
            f"weight must have shape {tuple(normalized_shape)}, not {tuple(weight.shape)}"
        )
    require(input.dtype, FLOATS + COMPLEX)
    x = widened_for(_rms_norm, input)
    eps = dtypes.FLOAT_LIMITS[dtypes.accumulator(x.dtype).to_real()][1] if eps is None else eps
    return in_format(
        to_dtype(_rms_norm(x, weight, dims=dims, eps=eps), input.dtype),
        suggest_memory_format(input),
    )


def _inverse_rms(x: Tensor, dims: Shape, eps: float) -> Tensor:
    return (x.square().mean(dims, keepdim=True) + eps).rsqrt()


@decomposition(
    lambda grad, x, weight, dims, eps: gradient_metas(x, weight, x._desc.shape[dims[0] :], 1)
)
def _rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, *, dims: Shape, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of a real input and of the weight."""
    grad, x = widened(grad), widened(x)
    scale = _inverse_rms(x, dims, eps)
    normalised = x * scale
    weighted = grad if weight is None else grad * weight
    stretch = (weighted * normalised).mean(dims, keepdim=True)
    return (weighted - normalised * stretch) * scale, _over_samples(grad * normalised, dims)


@decomposition(
    lambda x, weight, dims, eps: (
        pointwise_result(x) if weight is None else pointwise_result(x, weight)
    ),
    gradients=lambda grad, x, weight, dims, eps: _rms_norm_backward(
        grad, x, weight, dims=dims, eps=eps
    ),
)
def _rms_norm(x: Tensor, weight: Tensor | None, *, dims: Shape, eps: float) -> Tensor:
    x = widened(x)
    y = x * _inverse_rms(x, dims, eps)
    return y if weight is None else y * weight
