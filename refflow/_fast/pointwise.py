"""Plans for the pointwise template, csrc/kernels/pointwise.c."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from refflow._fast import loops
from refflow._fast.loops import TASK_ELEMENTS, Unsupported
from refflow._fast.native import ffi, kernel_of, lib, new_plan
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.core.loops import Loop, loops_of

SQUARE_TILE = 32  # each way, where an operand is transposed: whole cache lines on both sides
LONG_ROW = 256  # enough to be a tile by itself


class Tiling(NamedTuple):
    """Two loops of a call, cut into tiles, and the rest around them."""

    columns: Loop
    rows: Loop
    outer: list[Loop]
    tile_columns: int
    tile_rows: int

    def is_dense(self, array: int, itemsize: int) -> bool:
        """Whether the array's tiles have no gaps."""
        across = self.tile_columns == 1 or self.columns.strides[array] == itemsize
        down = self.tile_rows == 1 or self.rows.strides[array] == self.tile_columns * itemsize
        return across and down and (self.tile_rows == 1 or self.tile_columns == self.columns.size)

    def access(self, array: int, buffer: dtypes.dtype, convert: Any) -> dict[str, Any]:
        return loops.access(self.rows.strides[array], self.columns.strides[array], buffer, convert)

    def fields(self) -> dict[str, Any]:
        tiles = [self.columns.over_tiles(self.tile_columns), self.rows.over_tiles(self.tile_rows)]
        return {
            "rows": self.rows.size,
            "columns": self.columns.size,
            "tile_rows": self.tile_rows,
            "tile_columns": self.tile_columns,
            "tiles_per_task": TASK_ELEMENTS // (self.tile_rows * self.tile_columns),
            "tiles": loops.walk(tiles + self.outer),
        }


def _tiling(layouts: Sequence[Layout]) -> Tiling:
    """Columns follow the result's memory. Rows follow that of an operand which lies otherwise."""
    if layouts[0].may_overlap and any(
        operand.ndim for operand in layouts[1:]
    ):  # threads would race for its elements
        raise Unsupported
    outer = loops.coalesce(loops_of(layouts[0].shape, layouts), leader=0)
    columns = loops.take(outer, 0, len(layouts))
    crosswise = [
        (stride, index)
        for index, loop in enumerate(outer)
        for stride, column_stride in zip(loop.strides, columns.strides, strict=True)
        if 0 < stride < column_stride
    ]
    rows = loops.take(outer, min(crosswise)[1] if crosswise else 0, len(layouts))
    most_rows = SQUARE_TILE if crosswise else 1
    tile_columns = min(columns.size, lib.TILE_SIZE // min(rows.size, most_rows))
    by_itself = tile_columns >= LONG_ROW and not crosswise
    tile_rows = 1 if by_itself else min(rows.size, lib.TILE_SIZE // tile_columns)
    return Tiling(columns, rows, outer, tile_columns, tile_rows)


def pointwise_kernel(name: str, *layouts: Layout) -> Kernel:
    """Runs the loop `name` of pointwise_kernels.h. The first layout is the result's."""
    # A bool among other dtypes is a condition or a comparison's result. The signature will tell.
    wide = [dtypes.accumulator(layout.dtype) for layout in layouts]
    compute = next((dtype for dtype in wide if dtype is not dtypes.bool), dtypes.bool)
    loop = loops.export(f"pointwise_{name}", compute)
    signature = ffi.string(loop.signature).decode()
    if wide != [dtypes.bool if letter == "B" else compute for letter in signature]:
        raise Unsupported

    tiling = _tiling(layouts)
    accesses = []
    for array, (layout, buffer) in enumerate(zip(layouts, wide, strict=True)):
        convert = None
        if layout.dtype is not buffer or not tiling.is_dense(array, buffer.itemsize):
            source, target = (layout.dtype, buffer) if array else (buffer, layout.dtype)
            convert = loops.converter(source, target)
        accesses.append(tiling.access(array, buffer, convert))

    unbuffered = not any(access["convert"] for access in accesses)
    if unbuffered and tiling.tile_rows == 1:  # with no buffer to fit in, a tile can be a whole task
        tiling = tiling._replace(tile_columns=min(tiling.columns.size, TASK_ELEMENTS))
    fields = tiling.fields()
    plan = new_plan(
        "PointwisePlan",
        "pointwise_dense" if unbuffered and fields["tiles"]["count"] == 1 else "pointwise",
        loop=ffi.cast("PointwiseLoop", loop.address),
        arrays=len(layouts),
        access=accesses,
        **fields,
    )
    return kernel_of(plan, len(layouts))


def copy_kernel(result: Layout, x: Layout) -> Kernel:
    """Broadcasts, casts and restrides."""
    tiling = _tiling([result, x])
    convert = loops.converter(x.dtype, result.dtype)
    accesses = [tiling.access(0, result.dtype, convert), tiling.access(1, x.dtype, None)]
    return kernel_of(new_plan("PointwisePlan", "copy", access=accesses, **tiling.fields()), 2)
