"""Plans for batch norm and softmax: csrc/kernels/batch_norm.c and softmax.c."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from refflow._fast.loops import Unsupported
from refflow._fast.native import new_plan
from refflow._fast.staging import as_float32, contiguous, staged, with_innermost
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape


def batch_statistics(
    mean: Layout,
    var: Layout,
    x: Layout,
    running_mean: Layout | None,
    running_var: Layout | None,
    *,
    momentum: float,
) -> Kernel:
    running = [each for each in (running_mean, running_var) if each is not None]
    # They are updated where they lie, so a copy cannot stand in for them.
    if any(contiguous(as_float32(each)) is not each for each in running):
        raise Unsupported
    given = [mean, var, x, *running]
    fields = {"momentum": momentum, "has_running": bool(running)}
    return _over_channels("batch_statistics", x, given, 2, fields)


def batch_norm(
    y: Layout,
    x: Layout,
    mean: Layout,
    var: Layout,
    weight: Layout | None,
    bias: Layout | None,
    *,
    eps: float,
    training: bool,
) -> Kernel:
    fields = {"eps": eps, "has_weight": weight is not None, "has_bias": bias is not None}
    return _over_channels("batch_norm", x, [y, x, mean, var, weight, bias], 1, fields)


def batch_norm_backward(
    of_x: Layout,
    of_weight: Layout,
    of_bias: Layout,
    grad: Layout,
    x: Layout,
    mean: Layout,
    var: Layout,
    weight: Layout | None,
    *,
    eps: float,
    training: bool,
) -> Kernel:
    given = [of_x, of_weight, of_bias, grad, x, mean, var, weight]
    fields = {"eps": eps, "training": training, "has_weight": weight is not None}
    return _over_channels("batch_norm_gradients", x, given, 3, fields)


def _over_channels(
    kernel: str, x: Layout, layouts: Sequence[Layout | None], results: int, fields: dict[str, Any]
) -> Kernel:
    """Tensors like `x` are brought to channels-last if that is how it lies, else to row-major."""
    channels_last = with_innermost(1, x) is x
    channels, inner = x.shape[1], 1 if channels_last else prod(x.shape[2:])
    outer = x.numel // (channels * inner)
    plan = new_plan("BatchNormPlan", kernel, outer=outer, channels=channels, inner=inner, **fields)
    given = [layout for layout in layouts if layout is not None]
    wanted = [
        with_innermost(1, layout) if channels_last and layout.ndim > 1 else contiguous(layout)
        for layout in map(as_float32, given)
    ]
    return staged(plan, given, wanted, results)


def softmax(result: Layout, x: Layout, *, dims: Shape) -> Kernel:
    return _over_rows("softmax", result, x, dims)


def log_softmax(result: Layout, x: Layout, *, dims: Shape) -> Kernel:
    return _over_rows("log_softmax", result, x, dims)


def _over_rows(kernel: str, result: Layout, x: Layout, dims: Shape) -> Kernel:
    if len(dims) != 1:
        raise Unsupported
    columns = x.shape[dims[0]]
    plan = new_plan("SoftmaxPlan", kernel, rows=x.numel // columns, columns=columns)
    wanted = [with_innermost(dims[0], as_float32(layout)) for layout in (result, x)]
    return staged(plan, [result, x], wanted)
