"""Batch normalisation. Dim 1 holds the channels, and each has statistics of its own."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, memory_format
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import reduced_numel
from refflow.ops.rules.kernels import widened_for
from refflow.ops.rules.operands import FLOATS, require, same_dtype, to_dtype, widened
from refflow.ops.rules.result_meta import (
    CHANNELS_LAST,
    CONTIGUOUS,
    contiguous_like,
    dense_like,
    pointwise_result,
    suggest_memory_format,
)


@op("nn.functional.batch_norm")
def functional_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel: `(input - mean) / sqrt(var + eps) * weight + bias`.

    In training it uses the batch's mean and biased variance, and moves the running statistics by
    `momentum` towards the batch's mean and unbiased variance. Otherwise it uses the running
    statistics. A 16-bit input may have float32 parameters.

    >>> F.batch_norm(refflow.tensor([[10.0], [30.0]]), None, None, training=True)
    tensor([[-1.0000],
            [ 1.0000]])
    """
    if training and input.ndim > 1 and input.shape[0] * math.prod(input._desc.shape[2:]) == 1:
        raise ValueError(
            f"training needs more than 1 value per channel, not shape {tuple(input.shape)}"
        )
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be positive, not {eps}")
    statistics = running_mean, running_var
    return batch_norm(input, weight, bias, *statistics, training, momentum, eps, False)


@op()
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Applies `nn.functional.batch_norm`, with the parameters first. `cudnn_enabled` is ignored."""
    if input.shape == (0,):  # There are no samples and no channels.
        return input.clone()
    if not input.numel():  # As in PyTorch, the parameters' dtypes then do not matter.
        given = weight, bias, running_mean, running_var
        weight, bias, running_mean, running_var = (
            x if x is None else x.to(input.dtype) for x in given
        )
    statistics = running_mean, running_var
    return normalise_channels(input, weight, bias, *statistics, training, momentum, eps)[0]


@op(out=Out.EXACT)
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Applies `batch_norm`, and also returns the batch's mean and `1 / sqrt(var + eps)`.

    Outside training those two are empty.
    """
    if training and not input.numel():
        raise RuntimeError(f"training needs an element, but input has shape {tuple(input.shape)}")
    statistics = running_mean, running_var
    y, mean, var = normalise_channels(input, weight, bias, *statistics, training, momentum, eps)
    dtype = parameter_dtype(input, weight, bias, *statistics)
    if not training:
        return y, y.new_empty(0, dtype=dtype), y.new_empty(0, dtype=dtype)
    return y, mean.detach().to(dtype), (var.detach() + eps).rsqrt().to(dtype)


@op()
def batch_norm_update_stats(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """Updates the running statistics as `batch_norm` does in training, without normalising.

    It returns the batch's mean and biased variance, which carry no gradient.
    """
    if not input.numel():
        raise RuntimeError(f"needs an element, but input has shape {tuple(input.shape)}")
    statistics = running_mean, running_var
    _check_channels(input, *statistics)
    x, dtype = widened(input.detach()), parameter_dtype(input, *statistics)
    each = contiguous_like(x, x.shape[1:2])
    mean, var = _batch_statistics.several([each, each], x, *statistics, momentum=momentum)
    return mean.to(dtype), var.to(dtype)


def normalise_channels(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result of batch normalisation, and the mean and variance that it used."""
    _check_channels(input, running_mean, running_var, weight=weight, bias=bias)
    x = widened_for(_batch_norm, input)
    if training:
        each = contiguous_like(x, (x.shape[1],), dtypes.accumulator(x.dtype))
        mean, var = _batch_statistics.several(
            [each, each], x, running_mean, running_var, momentum=momentum
        )
    elif running_mean is None or running_var is None:
        raise RuntimeError("running_mean and running_var are needed when not training")
    else:
        mean, var = widened(running_mean), widened(running_var)
    result = dense_like(x, format=_format_of(input))
    y = _batch_norm(
        result, x, mean, var, *widened_parameters(x, weight, bias), eps=eps, training=training
    )
    return to_dtype(y, input.dtype), mean, var


def widened_parameters(
    x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Widens the parameters, unless `x` shows that the kernel does so itself."""
    if x._desc.itemsize == 2:
        return weight, bias
    return None if weight is None else widened(weight), None if bias is None else widened(bias)


def parameter_gradient_meta(x: Tensor, weight: Tensor | None, shape: Shape) -> TensorMeta:
    """Describes the gradient of a parameter. Only that of a 16-bit call can have 16 bits."""
    is_narrow = x._desc.itemsize == 2 and weight is not None and weight._desc.itemsize == 2
    return contiguous_like(x, shape, x.dtype if is_narrow else dtypes.accumulator(x.dtype))


def _format_of(x: Tensor) -> memory_format:
    """Returns a format in which `x` is contiguous, or else the one that its strides suggest."""
    if x.is_contiguous():
        return CONTIGUOUS
    format = CHANNELS_LAST.get(x.ndim, CONTIGUOUS)
    return format if x.is_contiguous(format) else suggest_memory_format(x)


def _check_channels(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **others: Tensor | None
) -> None:
    if input.ndim < 2:
        raise IndexError(f"input needs a batch and channels, but has shape {tuple(input.shape)}")
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must be given together")
    check_parameters(
        input, (input.shape[1],), running_mean=running_mean, running_var=running_var, **others
    )


def check_parameters(x: Tensor, shape: Shape, **parameters: Tensor | None) -> None:
    """Checks that each parameter has `shape`, and the dtype of `x` or its accumulator."""
    require(x.dtype, FLOATS)
    wide = dtypes.accumulator(x.dtype)
    for name, given in parameters.items():
        if given is not None and given._desc.shape != shape:
            raise RuntimeError(f"{name} must have shape {tuple(shape)}, not {tuple(given.shape)}")
        if given is not None and given.dtype is not wide:
            same_dtype(input=x, **parameters)


def parameter_dtype(x: Tensor, *parameters: Tensor | None) -> dtypes.dtype:
    """Returns the dtype of the statistics that an op returns."""
    return next((each.dtype for each in parameters if each is not None), x.dtype)


def _non_channel_dims(ndim: int) -> Shape:
    """Returns every dim except the channel dim."""
    return (0, *range(2, ndim))


def along_channels(ndim: int, *vectors: Any) -> list[Any]:
    """Reshapes per-channel arrays or tensors so that they broadcast against an input."""
    return [v if v is None else v.reshape(v.shape[0], *[1] * (ndim - 2)) for v in vectors]


@primitive(Rounding.REDUCTION, mutates=["running_mean", "running_var"])
def _batch_statistics(
    x: Array, running_mean: Array | None, running_var: Array | None, *, momentum: float
) -> tuple[Array, Array]:
    """Returns the mean and the biased variance, and updates the running ones.

    The results have no gradient, because that of `_batch_norm` accounts for them.
    """
    dims = _non_channel_dims(x.ndim)
    n = np.float64(reduced_numel(x.shape, dims))
    mean = x.sum(dims, keepdims=True) / max(n, 1)
    var = ((x - mean) ** 2).sum(dims) / max(n, 1)
    if n and running_mean is not None and running_var is not None:
        running_mean[...] = (1 - momentum) * running_mean + momentum * mean.ravel()
        running_var[...] = (1 - momentum) * running_var + momentum * var * n / (n - 1)
    return mean, var


@decomposition(
    lambda grad, x, mean, var, weight, **_: (
        pointwise_result(grad, x),
        *[parameter_gradient_meta(x, weight, mean.shape)] * 2,
    )
)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    *,
    eps: float,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the input, the weight and the bias."""
    grad, dims = widened(grad), _non_channel_dims(x.ndim)
    mean, var, weight = along_channels(x.ndim, mean, var, weight)
    scale = (var + eps).rsqrt()
    normalised = (x - mean) * scale
    grad_weight, grad_bias = (grad * normalised).sum(dims), grad.sum(dims)
    if training:  # The statistics depend on `x`, and cancel any shift or scaling of it.
        stretch, shift = along_channels(x.ndim, grad_weight, grad_bias)
        grad = grad - (shift + normalised * stretch) / reduced_numel(x.shape, dims)
    return grad * (scale if weight is None else scale * weight), grad_weight, grad_bias


def _batch_norm_gradients(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    eps: float,
    training: bool,
) -> tuple[Tensor | None, ...]:
    if training and is_grad_enabled():
        # A second derivative needs the statistics as functions of `x`.
        x = widened(x)
        mean, var = (
            x.mean(_non_channel_dims(x.ndim)),
            x.var(_non_channel_dims(x.ndim), correction=0),
        )
    grad_x, grad_weight, grad_bias = _batch_norm_backward(
        grad, x, mean, var, weight, eps=eps, training=training
    )
    return grad_x, None, None, grad_weight, grad_bias


@primitive(Rounding.REDUCTION, gradients=_batch_norm_gradients)
def _batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    eps: float,
    training: bool,
) -> Array:
    mean, var, weight, bias = along_channels(x.ndim, mean, var, weight, bias)
    y = (x - mean) / np.sqrt(var + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)
