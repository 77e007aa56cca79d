"""Layouts as nested loops, and as the `Walk` and `Access` structs that tell C about them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from refflow._fast.native import ffi, find, lib
from refflow.core import dtypes
from refflow.core.layout import Layout, Shape

TASK_ELEMENTS = 1 << 15
"""Less work than this is not worth handing to another thread."""


class Unsupported(Exception):
    """No kernel fits this call, so the reference is to run it."""


class Loop(NamedTuple):
    """One dim of several arrays."""

    size: int
    strides: Shape  # for each array, in bytes

    def over_tiles(self, tile: int) -> Loop:
        """The loop that takes `tile` elements at a step."""
        return Loop(-(-self.size // tile), tuple(stride * tile for stride in self.strides))


def loops_of(shape: Shape, layouts: Sequence[Layout]) -> list[Loop]:
    """A loop for each dim of `shape`, to which the layouts broadcast."""
    strides = [_broadcast_strides(layout, len(shape)) for layout in layouts]
    return [Loop(size, tuple(each[dim] for each in strides)) for dim, size in enumerate(shape)]


def _broadcast_strides(layout: Layout, ndim: int) -> list[int]:
    pairs = zip(layout.shape, layout.strides, strict=True)
    own = [stride * layout.dtype.itemsize if size > 1 else 0 for size, stride in pairs]
    return [0] * (ndim - layout.ndim) + own


def coalesce(loops: Iterable[Loop], leader: int) -> list[Loop]:
    """The fewest loops that do the same, innermost first in the memory of array `leader`."""
    merged: list[Loop] = []
    for loop in sorted(loops, key=lambda loop: loop.strides[leader]):
        if merged and continues(merged[-1], loop):
            merged[-1] = Loop(merged[-1].size * loop.size, merged[-1].strides)
        elif loop.size > 1:
            merged.append(loop)
    return merged


def continues(inner: Loop, outer: Loop) -> bool:
    """Whether a step of `outer` lands where `inner` would have gone next, in every array."""
    return outer.strides == tuple(inner.size * stride for stride in inner.strides)


def take(loops: list[Loop], index: int, arrays: int) -> Loop:
    """Removes a loop from the list. If none is left, gives one that runs once."""
    return loops.pop(index) if loops else Loop(1, (0,) * arrays)


def walk(loops: Sequence[Loop]) -> dict[str, Any]:
    if len(loops) > lib.MAX_DIMS:
        raise Unsupported
    sizes = [loop.size for loop in loops]
    strides = [loop.strides for loop in loops]
    return {"ndim": len(loops), "count": prod(sizes), "sizes": sizes, "strides": strides}


def export(name: str, dtype: dtypes.dtype) -> Any:
    """What C exports under `name` for this dtype."""
    if found := find(f"{name}_{_c_name(dtype)}"):
        return found
    raise Unsupported


def access(
    row_stride: int, column_stride: int, buffer: dtypes.dtype, convert: Any = None
) -> dict[str, Any]:
    return {
        "convert": convert or ffi.NULL,
        "row_stride": row_stride,
        "column_stride": column_stride,
        "buffer_itemsize": buffer.itemsize,
    }


def converter(source: dtypes.dtype, target: dtypes.dtype) -> Any:
    if source is target:  # moved as integers: no NaN changes, and any dtype of that size will do
        source = target = dtypes.BY_NAME.get(f"int{8 * source.itemsize}", source)
    return ffi.cast("Converter", export(f"{_c_name(source)}_to", target).address)


def _c_name(dtype: dtypes.dtype) -> str:
    return "boolean" if dtype is dtypes.bool else dtype.name
