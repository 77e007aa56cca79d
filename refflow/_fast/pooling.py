"""Plans for max pooling, `unfold` and `fold`: csrc/kernels/pooling.c and patches.c."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from refflow._fast import resampling
from refflow._fast.loops import Unsupported
from refflow._fast.native import Plan, new_plan
from refflow._fast.staging import as_float32, contiguous, staged, with_innermost
from refflow._fast.windows import WIDEST_VECTOR, Axis, axes_of, on_contiguous, padded_to
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape
from refflow.ops.rules.windows import Window

_SMALL_WINDOW = 16  # taps


def max_pool(values: Layout, indices: Layout, x: Layout, *, window: Window) -> Kernel:
    axes = axes_of(window, x.shape, values.shape)
    if any(axis.dilation > axis.input for axis in axes):  # a window could step over the whole input
        raise Unsupported
    wide = as_float32(values), indices, as_float32(x)
    return _pooling("max_pool", axes, [values, indices, x], wide, results=2)


def max_pool_backward(x: Layout, grad: Layout, indices: Layout, *, size: Shape) -> Kernel:
    axes = [Axis(*sizes) for sizes in zip(size, grad.shape[-len(size) :], strict=True)]
    wide = as_float32(x), as_float32(grad), indices
    return _pooling("max_pool_gradient", axes, [x, grad, indices], wide, results=1)


def window_sum(y: Layout, x: Layout, *, window: Window) -> Kernel:
    """Small channels-last windows are summed at once, and others one dim at a time."""
    axes = axes_of(window, x.shape, y.shape)
    if _channels_last(y, len(axes)) and prod(window.kernel) <= _SMALL_WINDOW:
        return _pooling("window_sum", axes, [y, x], [as_float32(y), as_float32(x)], results=1)
    return resampling.window_sum(y, x, window=window)


def _channels_last(image: Layout, rank: int) -> bool:
    dim = image.ndim - rank - 1
    return image.shape[dim] >= WIDEST_VECTOR and with_innermost(dim, image) is image


def _pooling(
    name: str, axes: Sequence[Axis], given: Sequence[Layout], wide: Sequence[Layout], results: int
) -> Kernel:
    """The first result decides whether the kernel has the channels last."""
    result, dim = given[0], given[0].ndim - len(axes) - 1
    if _channels_last(result, len(axes)):
        channels, wanted = result.shape[dim], [with_innermost(dim, layout) for layout in wide]
    else:
        channels, wanted = 1, [contiguous(layout) for layout in wide]
    planes = prod(result.shape[: dim + 1]) // channels
    plan = new_plan("PoolingPlan", name, planes=planes, channels=channels, axes=padded_to(3, axes))
    return staged(plan, given, wanted, results)


def to_columns(columns: Layout, x: Layout, *, window: Window) -> Kernel:
    return on_contiguous(_patches("to_columns", x, window), [columns, x])


def from_columns(x: Layout, columns: Layout, *, size: Shape, window: Window) -> Kernel:
    return on_contiguous(_patches("from_columns", x, window), [x, columns])


def _patches(name: str, x: Layout, window: Window) -> Plan:
    axes = padded_to(3, axes_of(window, x.shape, window.output(x.shape[-2:])))
    return new_plan("PoolingPlan", name, planes=prod(x.shape[:-2]), channels=1, axes=axes)
