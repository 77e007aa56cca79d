"""Group, instance and local response normalization."""

from __future__ import annotations

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import decomposition
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.nn.images import in_format
from refflow.ops.nn.normalization.batch_norm import (
    along_channels,
    check_parameters,
    normalise_channels,
    parameter_dtype,
)
from refflow.ops.nn.normalization.layer_norm import (
    _layer_norm_backward,
    functional_layer_norm,
    gradient_metas,
    mean_and_inverse_std,
)
from refflow.ops.nn.padding import constant_pad_nd
from refflow.ops.nn.resampling import window_sum
from refflow.ops.rules.kernels import widened_for
from refflow.ops.rules.operands import FLOATS, INTEGERS, require, to_dtype, widened
from refflow.ops.rules.result_meta import CONTIGUOUS, dense_like, suggest_memory_format
from refflow.ops.rules.windows import window


@op("nn.functional.group_norm")
def functional_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each group of channels in each sample, with a weight and a bias per channel."""
    if input.ndim >= 2 and input.numel() == num_groups:
        raise ValueError(
            f"needs more than 1 value per channel, but input has shape {tuple(input.shape)}"
        )
    return group_norm(input, num_groups, weight, bias, eps)


@op()
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """Applies `nn.functional.group_norm`, even to single values. `cudnn_enabled` is ignored."""
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise RuntimeError(
            f"input must have a batch and channels that are divisible by num_groups={num_groups}, "
            f"but has shape {tuple(input.shape)}"
        )
    check_parameters(input, (input.shape[1],), weight=weight, bias=bias)
    y = _group_norm(widened_for(_group_norm, input), weight, bias, groups=num_groups, eps=eps)
    return in_format(to_dtype(y, input.dtype), suggest_memory_format(input))


@decomposition(
    lambda grad, x, weight, groups, eps: gradient_metas(x, weight, x._desc.shape[1:2], 2)
)
def _group_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, *, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the input, the weight and the bias."""
    grad, x = widened(grad), widened(x)
    weighted = grad if weight is None else grad * along_channels(x.ndim, weight)[0]
    grad_x, _, _ = _layer_norm_backward(
        _groups(weighted, groups), _groups(x, groups), None, dims=(2,), eps=eps
    )
    normalised = _group_norm(x, None, None, groups=groups, eps=eps)
    others = (0, *range(2, x.ndim))
    return grad_x.reshape(x.shape), (grad * normalised).sum(others), grad.sum(others)


@decomposition(
    lambda x, weight, bias, groups, eps: dense_like(x, format=CONTIGUOUS),
    gradients=lambda grad, x, weight, groups, eps: _group_norm_backward(
        grad, x, weight, groups=groups, eps=eps
    ),
)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, groups: int, eps: float
) -> Tensor:
    rows = _groups(x, groups)
    y = functional_layer_norm(rows, rows.shape[-1:], eps=eps).view(x.shape)
    weight, bias = along_channels(x.ndim, weight, bias)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@op(one_node=True)
def native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Applies `group_norm`, and also returns each group's mean and `1 / sqrt(var + eps)`."""
    if input.shape[:2] != (N, C) or input.numel() != N * C * HxW:
        raise RuntimeError(f"N={N}, C={C} and HxW={HxW} do not describe {tuple(input.shape)}")
    y = group_norm(input, group, weight, bias, eps)
    mean, scale = mean_and_inverse_std(_groups(input, group), (2,), eps)
    dtype = parameter_dtype(input, weight, bias)
    return y, in_format(mean.squeeze(2).to(dtype)), in_format(scale.squeeze(2).to(dtype))


def _groups(x: Tensor, groups: int) -> Tensor:
    """Reshapes `x` to (batch, groups, elements of a group), in at least float32."""
    return widened(x).reshape(x.shape[0], groups, x.shape[1:].numel() // groups)


@op("nn.functional.instance_norm")
def functional_instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of each sample with its own mean and variance.

    The running statistics move towards the average over the samples.
    """
    if use_input_stats and input.shape[2:].numel() == 1:
        raise ValueError(
            f"training needs more than 1 spatial element, but input has shape {tuple(input.shape)}"
        )
    statistics = running_mean, running_var
    return instance_norm(input, weight, bias, *statistics, use_input_stats, momentum, eps, False)


@op()
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Applies `nn.functional.instance_norm`, with the parameters first.

    `cudnn_enabled` is ignored.
    """
    if input.ndim < 2:
        raise IndexError(f"input needs a batch and channels, but has shape {tuple(input.shape)}")
    batch, channels = input.shape[:2]
    # The running statistics may have any dtype. They are used in that of the other parameters.
    dtype = next(
        (v.dtype for v in (weight, bias) if v is not None), dtypes.accumulator(input.dtype)
    )
    given = {
        "weight": weight,
        "bias": bias,
        "running_mean": None if running_mean is None else running_mean.to(dtype),
        "running_var": None if running_var is None else running_var.to(dtype),
    }
    check_parameters(input, (channels,), **given)
    if use_input_stats and running_mean is None and running_var is None and input.numel():
        y = _group_norm(widened_for(_group_norm, input), weight, bias, groups=channels, eps=eps)
        return to_dtype(y, input.dtype)
    # Treat the batch as one sample that has the channels of all samples.
    x = input.contiguous().view(1, batch * channels, *input.shape[2:])
    weight, bias, means, variances = (v if v is None else v.repeat(batch) for v in given.values())
    y, _, _ = normalise_channels(x, weight, bias, means, variances, use_input_stats, momentum, eps)
    for running, moved in ((running_mean, means), (running_var, variances)):
        if running is not None and moved is not None and use_input_stats and input.numel():
            running.detach().copy_(moved.detach().view(batch, channels).mean(0))
    return y.view(input.shape)


@op("nn.functional.", in_float32=True)
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Computes `input / (k + alpha · m) ** beta`, where `m` is a mean square of nearby channels.

    The window of `size` channels is centred on the element, with one more before it if `size` is
    even. Channels beyond the ends count as zeros.
    """
    if input.ndim < 3:
        raise ValueError(f"input must have at least 3 dims, not shape {tuple(input.shape)}")
    if not input.numel():
        return input
    if size < 1:
        raise RuntimeError(f"size must be at least 1, not {size}")
    require(input.dtype, INTEGERS + FLOATS)
    widths = (0, 0) * (input.ndim - 2) + (size // 2, (size - 1) // 2)
    squares = constant_pad_nd(input.square(), widths).movedim(1, -1)
    sums = window_sum(squares, window(1, size, 1, 0, 1)).movedim(-1, 1)
    mean = sums / size if input.is_floating_point() else sums // size
    return input / (k + alpha * mean) ** beta
