"""Layouts as nested loops, and as the `Walk` and `Access` structs that tell C about them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from refflow._fast.native import ffi, find, lib
from refflow.core import dtypes
from refflow.core.loops import Loop, fewest

TASK_ELEMENTS = 1 << 15
"""Less work than this is not worth handing to another thread."""


class Unsupported(Exception):
    """No kernel fits this call, so the reference is to run it."""


def coalesce(loops: Iterable[Loop], leader: int) -> list[Loop]:
    """The fewest loops that do the same, innermost first in the memory of array `leader`."""
    return fewest(sorted(loops, key=lambda loop: loop.strides[leader]))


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
