"""The strides of views: how a reshaped or an indexed tensor reads its base's memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from refflow.core.tensor.metadata import Shape, TensorMeta, concrete, dense_strides, same_ints
from refflow.ops.rules.dims import out_of_bounds

Part = int | slice | None
"""One basic index: an int removes a dim, a slice narrows it, and None inserts a new one."""


def resolve_shape(shape: Shape, x: TensorMeta) -> Shape:
    """Checks a new shape for the elements of `x`, and infers the size that is -1."""
    known, unknown, is_valid = 1, -1, True
    for dim in range(len(shape)):
        if shape[dim] == -1 and unknown < 0:
            unknown = dim
        else:
            known, is_valid = known * shape[dim], is_valid and shape[dim] >= 0
    numel = x.numel if x.concrete_shape is x.shape else prod(x.shape)
    if is_valid and unknown < 0 and known == numel:
        return shape
    if is_valid and unknown >= 0 and known and numel % known == 0:
        return (*shape[:unknown], numel // known, *shape[unknown + 1 :])
    raise RuntimeError(f"shape {shape} is invalid for {x.numel} elements, of shape {x.shape}")


def strides_for(x: TensorMeta, shape: Shape) -> Shape | None:
    """Returns strides that read the elements of `x` in order as `shape`, or None if there are none.

    Neighbouring dims of `x` that are contiguous in memory form a run. The new dims may divide each
    run in any way, but no new dim may span two runs.
    """
    if not x.numel and same_ints(shape, x.shape):
        return x.strides
    if x.is_row_major or not x.numel or not x.ndim:
        return dense_strides(shape)
    runs = [[1, x.strides[-1]]]  # The length and stride of each run, innermost first.
    for dim in range(x.ndim - 1, -1, -1):
        size, stride = x.concrete_shape[dim], x.strides[dim]
        if size == 1 or stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    sizes, strides = list(concrete(shape)), []
    for length, stride in runs:
        covered = 1
        while sizes and (covered < length or sizes[-1] == 1):
            strides.append(covered * stride)
            covered *= sizes.pop()
        if covered != length:
            return None
    return tuple(strides[::-1])


def permuted(x: TensorMeta, dims: Sequence[int]) -> TensorMeta:
    return x.restrided([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims])


def basic_parts(key: Any, ndim: int) -> tuple[Part, ...] | None:
    """Splits a key of ints, slices, None and one `...` into parts. Any other key gives None."""
    items = key if type(key) is tuple else (key,)
    taken, ellipsis = 0, -1
    for position in range(len(items)):
        item = items[position]
        if type(item) is int or (type(item) is slice and _is_plain(item)):
            taken += 1
        elif item is ... and ellipsis < 0:
            ellipsis = position
        elif item is not None:
            return None
    if taken > ndim:
        return None
    if ellipsis < 0:
        return items
    return (*items[:ellipsis], *[slice(None)] * (ndim - taken), *items[ellipsis + 1 :])


def _is_plain(item: slice) -> bool:
    start, stop, step = item.start, item.stop, item.step
    has_plain_step = step is None or (type(step) is int and step > 0)
    return (
        has_plain_step
        and (start is None or type(start) is int)
        and (stop is None or type(stop) is int)
    )


def indexed(x: TensorMeta, parts: Sequence[Part]) -> tuple[TensorMeta, int]:
    """Returns the metadata of `x[parts]`, and its offset from `x` in elements.

    Steps must be positive. The dims after the last part are kept whole.
    """
    shape: list[int] = []
    strides: list[int] = []
    dim = shift = 0
    for part in parts:
        if part is None:
            shape.append(1)
            strides.append(x.shape[dim] * x.strides[dim] if dim < x.ndim else 1)
            continue
        size, stride = x.shape[dim], x.strides[dim]
        if isinstance(part, slice):
            start, stop = _clamped(part.start, 0, size), _clamped(part.stop, size, size)
            step = 1 if part.step is None else part.step
            shape.append((stop - start + step - 1) // step if stop > start else 0)
            strides.append(stride * step)
        elif -size <= part < size:
            start = part + size if part < 0 else part
        else:
            raise IndexError(out_of_bounds(part, dim, size))
        shift += start * stride
        dim += 1
    for rest in range(dim, x.ndim):
        shape.append(x.shape[rest])
        strides.append(x.strides[rest])
    return x.restrided(shape, strides), shift


def _clamped(bound: int | None, default: int, size: int) -> int:
    if bound is None:
        return default
    if bound < 0:
        return bound + size if bound > -size else 0
    return bound if bound < size else size
