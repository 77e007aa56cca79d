"""Plans for the normalisations: csrc/kernels/batch_norm.c and sample_norm.c."""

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


def layer_norm(
    y: Layout, x: Layout, weight: Layout | None, bias: Layout | None, *, dims: Shape, eps: float
) -> Kernel:
    return _over_samples([y], [x, weight, bias], _rows(x, dims), eps, weight, bias)


def layer_norm_backward(*layouts: Any, dims: Shape, eps: float) -> Kernel:
    *_, of_bias, _, x, weight = layouts
    return _over_samples(layouts[:3], layouts[3:], _rows(x, dims), eps, weight, of_bias)


def rms_norm(y: Layout, x: Layout, weight: Layout | None, *, dims: Shape, eps: float) -> Kernel:
    return _over_samples([y], [x, weight], _rows(x, dims), eps, weight, None, is_centred=False)


def rms_norm_backward(*layouts: Any, dims: Shape, eps: float) -> Kernel:
    *_, x, weight = layouts
    sizes = _rows(x, dims)
    return _over_samples(layouts[:2], layouts[2:], sizes, eps, weight, None, is_centred=False)


def group_norm(
    y: Layout, x: Layout, weight: Layout | None, bias: Layout | None, *, groups: int, eps: float
) -> Kernel:
    return _over_samples([y], [x, weight, bias], _groups(x, groups), eps, weight, bias)


def group_norm_backward(*layouts: Any, groups: int, eps: float) -> Kernel:
    *_, of_bias, _, x, weight = layouts
    return _over_samples(layouts[:3], layouts[3:], _groups(x, groups), eps, weight, of_bias)


def _rows(x: Layout, dims: Shape) -> Shape:
    return prod(x.shape[: dims[0]]), 1, prod(x.shape[dims[0] :]), 1


def _groups(x: Layout, groups: int) -> Shape:
    return x.shape[0], groups, x.shape[1] // groups, prod(x.shape[2:])


def _over_samples(
    results: Sequence[Layout],
    operands: Sequence[Layout | None],
    sizes: Shape,
    eps: float,
    weight: Layout | None,
    bias: Layout | None,
    is_centred: bool = True,
) -> Kernel:
    """One result is the normalised input. Several are the gradients."""
    plan = new_plan(
        "SampleNormPlan",
        "sample_norm" if len(results) == 1 else "sample_norm_gradients",
        **dict(zip(("samples", "groups", "channels", "inner"), sizes, strict=True)),
        eps=eps,
        is_centred=is_centred,
        has_weight=weight is not None,
        has_bias=bias is not None,
    )
    given = [*results, *(layout for layout in operands if layout is not None)]
    return staged(plan, given, [contiguous(as_float32(each)) for each in given], len(results))
