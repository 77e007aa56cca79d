"""Plans for resizing and for sums over windows, one dim at a time: csrc/kernels/blend.c."""

from __future__ import annotations

from math import prod

import numpy as np

from refflow._fast.allocator import allocator
from refflow._fast.loops import Unsupported
from refflow._fast.native import new_plan
from refflow._fast.staging import as_float32, contiguous, staged
from refflow._fast.windows import Axis, axes_of
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape, dense
from refflow.core.tensor import Tensor, from_array
from refflow.ops.rules.dims import replaced
from refflow.ops.rules.windows import Window

_LARGEST_TABLE = 1 << 24  # taps of all outputs together


def blend(y: Layout, x: Layout, sources: Layout, weights: Layout, *, dim: int) -> Kernel:
    return _along("blend", dim, y, x, sources, weights)


def unblend(
    x: Layout, y: Layout, sources: Layout, weights: Layout, *, dim: int, size: int
) -> Kernel:
    return _along("unblend", dim, x, y, sources, weights)


def _along(
    name: str, dim: int, result: Layout, operand: Layout, sources: Layout, weights: Layout
) -> Kernel:
    inputs = (operand if name == "blend" else result).shape[dim]
    outputs, taps = sources.shape
    is_plain = sources.dtype is dtypes.int64 and weights.shape == sources.shape
    if not is_plain or max(inputs, outputs) >= 2**31:
        raise Unsupported
    order = (result if result.numel > operand.numel else operand).memory_order
    inner = prod(result.shape[other] for other in order[: order.index(dim)])
    sizes = {"inputs": inputs, "outputs": outputs, "inner": inner, "taps": taps}
    plan = new_plan("BlendPlan", name, outer=result.numel // inner // result.shape[dim], **sizes)
    wanted = [
        each if each.is_dense_in(order) else dense(each.shape, each.dtype, order=order)
        for each in map(as_float32, (result, operand))
    ]
    tables = contiguous(sources), contiguous(as_float32(weights))
    return staged(plan, [result, operand, sources, weights], [*wanted, *tables])


def window_sum(y: Layout, x: Layout, *, window: Window) -> Kernel:
    """The outermost dim goes first, so that the innermost, which is slowest, has least to do."""
    axes = axes_of(window, x.shape, y.shape)
    return _dim_by_dim("blend", y, x, list(enumerate(axes, x.ndim - len(axes))))


def window_spread(x: Layout, y: Layout, *, window: Window, shape: Shape) -> Kernel:
    axes = axes_of(window, x.shape, y.shape)
    return _dim_by_dim("unblend", x, y, list(enumerate(axes, x.ndim - len(axes)))[::-1])


def _dim_by_dim(name: str, result: Layout, operand: Layout, axes: list[tuple[int, Axis]]) -> Kernel:
    (dim, axis), *rest = axes
    shape = replaced(operand.shape, dim, result.shape[dim])
    partial = dense(shape, dtypes.float32, order=operand.memory_order) if rest else result
    sources, weights = _taps(axis)
    first = _along(name, dim, partial, operand, sources._layout, weights._layout)
    if not rest:
        return lambda result, operand: first(result, operand, sources, weights)
    allocate, others = allocator(partial), _dim_by_dim(name, result, partial, rest)

    def run(result: Tensor, operand: Tensor) -> None:
        sums = allocate()
        first(sums, operand, sources, weights)
        others(result, sums)

    return run


def _taps(axis: Axis) -> tuple[Tensor, Tensor]:
    if axis.output * axis.size > _LARGEST_TABLE:
        raise Unsupported
    starts = np.arange(axis.output) * axis.stride - axis.padding
    sources = np.add.outer(starts, np.arange(axis.size) * axis.dilation)
    inside = np.where(sources < 0, axis.input, sources)
    return from_array(inside), from_array(np.ones(sources.shape, np.float32))
