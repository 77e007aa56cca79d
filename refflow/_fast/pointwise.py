"""Plans for the pointwise template, csrc/kernels/pointwise.c."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from refflow._fast import loops
from refflow._fast.loops import TASK_ELEMENTS, Unsupported
from refflow._fast.native import Plan, ffi, find, kernel_of, lib, new_plan
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.core.loops import Loop, loops_of
from refflow.core.primitive import Primitive

SQUARE_TILE = 32  # each way, where an operand is transposed: whole cache lines on both sides
SQUARE_COPY = 64  # the same for a copy, whose tiles need not fit in a buffer
WHOLE_LINES = 16  # elements
BEYOND_CACHE = 8 << 20  # bytes of a copy, which is then better written straight to memory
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


def _tiling(
    all_loops: Sequence[Loop], layouts: Sequence[Layout], square: int = SQUARE_TILE
) -> Tiling:
    """Columns follow the result's memory. Rows follow that of an operand which lies otherwise."""
    if layouts[0].may_overlap and any(operand.ndim for operand in layouts[1:]):
        raise Unsupported  # threads would race for its elements
    outer = loops.coalesce(all_loops, leader=0)
    columns = loops.take(outer, 0, len(layouts))
    crosswise = [
        (stride, index)
        for index, loop in enumerate(outer)
        for stride, column_stride in zip(loop.strides, columns.strides, strict=True)
        if 0 < stride < column_stride
    ]
    rows = loops.take(outer, min(crosswise)[1] if crosswise else 0, len(layouts))
    if crosswise:
        tile_rows = min(rows.size, square)
        tile_columns = min(columns.size, square * square // tile_rows if tile_rows < 4 else square)
        if tile_columns < 8:  # too thin to fill a square
            tile_rows = min(rows.size, square * square // tile_columns)
        return Tiling(columns, rows, outer, tile_columns, tile_rows)
    # Tiles of one size let the buffer of a broadcast operand serve them all.
    tiles = -(-columns.size // lib.TILE_SIZE)
    tile_columns = min(columns.size, -(-columns.size // (tiles * WHOLE_LINES)) * WHOLE_LINES)
    tile_rows = 1 if tile_columns >= LONG_ROW else min(rows.size, lib.TILE_SIZE // tile_columns)
    return Tiling(columns, rows, outer, tile_columns, tile_rows)


def pointwise_kernel(name: str, *layouts: Layout, constants: Sequence[float] = ()) -> Kernel:
    """Runs a loop of pointwise_kernels.h or function_kernels.h. The result's layout is first."""
    wide = [layout.dtype for layout in layouts]
    if len(set(wide)) > 1 or not find(f"pointwise_{name}_{wide[0].name}"):  # see halves.c
        wide = [dtypes.accumulator(dtype) for dtype in wide]
    fields = template_fields(find_loop(name, wide), layouts, wide)
    return kernel_of(ffi.new("PointwisePlan *", fields | {"constants": constants}), len(layouts))


def find_loop(name: str, wide: Sequence[dtypes.dtype]) -> Any:
    """The loop of this name for a result and operands of these dtypes."""
    # A bool among other dtypes is a condition or a comparison's result. The signature will tell.
    compute = next((dtype for dtype in wide if dtype is not dtypes.bool), dtypes.bool)
    loop = loops.export(f"pointwise_{name}", compute)
    signature = ffi.string(loop.signature).decode()
    if list(wide) != [dtypes.bool if letter == "B" else compute for letter in signature]:
        raise Unsupported
    return ffi.cast("PointwiseLoop", loop.address)


def template_fields(
    loop: Any, layouts: Sequence[Layout], wide: Sequence[dtypes.dtype]
) -> dict[str, Any]:
    """Of a plan that runs a loop over arrays, which the loop sees with the `wide` dtypes."""
    tiling = _tiling(loops_of(layouts[0].shape, layouts), layouts)
    accesses = []
    for array, (layout, buffer) in enumerate(zip(layouts, wide, strict=True)):
        convert = None
        if layout.dtype is not buffer or not tiling.is_dense(array, buffer.itemsize):
            source, target = (layout.dtype, buffer) if array else (buffer, layout.dtype)
            convert = loops.converter(source, target)
        accesses.append(tiling.access(array, buffer, convert))

    unbuffered = not any(access["convert"] for access in accesses)
    # With no buffer to fit in, or only those of single numbers, a tile can be a whole task.
    varies_in_buffer = any(access["convert"] and access["column_stride"] for access in accesses)
    if tiling.tile_rows == 1 and not varies_in_buffer and not accesses[0]["convert"]:
        tiling = tiling._replace(tile_columns=min(tiling.columns.size, TASK_ELEMENTS))
    fields = tiling.fields()
    template = "pointwise_dense" if unbuffered and fields["tiles"]["count"] == 1 else "pointwise"
    kernel = ffi.cast("Kernel", find(template).address)
    return fields | {"kernel": kernel, "loop": loop, "arrays": len(layouts), "access": accesses}


def constants_of(primitive: Primitive, attributes: Mapping[str, float]) -> list[float]:
    """A loop's constants are its primitive's attributes, in the order of the signature."""
    order = inspect.signature(primitive.body).parameters
    return [attributes[each] for each in order if each in attributes]


def copy_kernel(result: Layout, x: Layout) -> Kernel:
    """Broadcasts, casts and restrides."""
    return kernel_of(copy_plan(loops_of(result.shape, [result, x]), result, x), 2)


def copy_plan(all_loops: Sequence[Loop], result: Layout, x: Layout) -> Plan:
    tiling = _tiling(all_loops, [result, x], SQUARE_COPY)
    if tiling.tile_rows == 1:  # with no buffer to fit in, a tile can be a whole task
        columns = min(tiling.columns.size, TASK_ELEMENTS)
        rows = min(tiling.rows.size, TASK_ELEMENTS // columns)
        tiling = tiling._replace(tile_columns=columns, tile_rows=rows)
    convert = loops.converter(x.dtype, result.dtype)
    is_plain = x.dtype is result.dtype and set(tiling.columns.strides) == {x.dtype.itemsize}
    is_large = result.nbytes > BEYOND_CACHE and tiling.tile_columns >= lib.TILE_SIZE
    if is_plain and is_large and (stream := find("stream")):
        convert = ffi.cast("Converter", stream.address)
    accesses = [tiling.access(0, result.dtype, convert), tiling.access(1, x.dtype, None)]
    return new_plan("PointwisePlan", "copy", access=accesses, **tiling.fields())
