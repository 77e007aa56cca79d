"""Arithmetic on views, with which a pass computes only a part of an elementwise result."""

from __future__ import annotations

from collections.abc import Sequence

from refflow.core.tensor.metadata import Shape
from refflow.graph.ir.nodes import Value
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.result_meta import broadcast_strides


def narrowed(value: Value, dim: int, start: int, end: int) -> Value:
    """Slices along a negative dim, unless the value is broadcast along it."""
    meta = value.meta
    if -dim > meta.ndim or meta.shape[dim] == 1:
        return value
    shape = replace_dim(meta.shape, dim + meta.ndim, end - start)
    return value.restrided(shape, meta.strides, start * meta.strides[dim])


def permuted(value: Value, shape: Shape, order: Sequence[int]) -> Value:
    """Broadcasts a value to a shape, and then reorders its dims."""
    strides = broadcast_strides(value.meta, shape)
    return value.restrided([shape[dim] for dim in order], [strides[dim] for dim in order])


def matching_dims(view: Value, base: Value) -> list[int] | None:
    """Returns the order of dims that turns `view` into `base`, if it is a transpose of it."""
    if view.offset != base.offset or sorted(_steps(view)) != sorted(_steps(base)):
        return None
    remaining: list[object] = [*_steps(view)]
    order = []
    for step in _steps(base):
        order.append(remaining.index(step))
        remaining[order[-1]] = None
    return order


def _steps(value: Value) -> list[tuple[int, int]]:
    """Returns the size and the stride of each dim. The stride of a dim of size 1 counts as 0."""
    return [
        (n, step * (n > 1)) for n, step in zip(value.meta.shape, value.meta.strides, strict=True)
    ]


def reindexed(operand: Value, result: Value, view: Value) -> Value | None:
    """Returns the elements of `operand` that yield a view of an elementwise node's `result`.

    It returns None if strides cannot describe them, as when the view merges a dim along which the
    operand is broadcast with one along which it is not.
    """
    meta = result.meta
    if (view.offset, view.meta.dtype, _steps(view)) == (result.offset, meta.dtype, _steps(result)):
        return operand
    if not result.is_whole or view.meta.dtype is not meta.dtype or not view.meta.numel:
        return None
    # The result's dims, innermost first, merged wherever the operand allows it. Each has a size, a
    # stride in the result, and a stride in the operand.
    dims = [[1, 1, 0]]
    operand_strides = broadcast_strides(operand.meta, meta.shape)
    for dim in (each for each in meta.memory_order if meta.shape[each] > 1):
        if operand_strides[dim] == dims[-1][0] * dims[-1][2]:
            dims[-1][0] *= meta.shape[dim]
        else:
            dims.append([meta.shape[dim], meta.strides[dim], operand_strides[dim]])
    reached = [view.offset // meta.itemsize // step % size for size, step, _ in dims]
    shift = sum(index * stride for index, (_, _, stride) in zip(reached, dims, strict=True))
    strides = [0] * view.meta.ndim
    for dim, (size, stride) in enumerate(zip(view.meta.shape, view.meta.strides, strict=True)):
        if size > 1 and stride:
            at = max(at for at, (_, step, _) in enumerate(dims) if step <= stride)
            count, rest = divmod(stride, dims[at][1])
            reached[at] += (size - 1) * count
            if rest or reached[at] >= dims[at][0]:
                return None
            strides[dim] = count * dims[at][2]
    return operand.restrided(view.meta.shape, strides, shift)
