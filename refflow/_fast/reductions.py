"""Plans for the reduction template, csrc/kernels/reduce.c."""

from __future__ import annotations

from collections.abc import Sequence
from math import isqrt, prod

from refflow._fast import loops
from refflow._fast.loops import TASK_ELEMENTS, Unsupported
from refflow._fast.native import kernel_of, lib, new_plan
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape
from refflow.core.loops import Loop, loops_of

LONG_RUN = 32  # terms: enough to fill the accumulators of a fold along them
FEW_OUTPUTS = 8  # too few to fill a vector in a fold across them
UNBUFFERED_TILE = 8192
ENOUGH_TASKS = 64  # for any pool. The true number of threads must not change the order of a sum


def reduction_kernel(name: str, result: Layout, x: Layout, dims: Sequence[int]) -> Kernel:
    """Runs the reduction `name` of reduce_kernels.h. The result may keep the dims or drop them."""
    compute = dtypes.accumulator(result.dtype)
    reduction = loops.export(f"reduction_{name}", compute)
    all_loops = loops_of(x.shape, [with_dims_kept(result, x, dims), x])
    kept = loops.coalesce((loop for d, loop in enumerate(all_loops) if d not in dims), leader=1)
    reduced = loops.coalesce((loop for d, loop in enumerate(all_loops) if d in dims), leader=1)
    total_terms = prod(loop.size for loop in reduced)
    outputs, terms = loops.take(kept, 0, 2), loops.take(reduced, 0, 2)

    along = _folds_along(outputs, terms)
    rows, columns = (outputs, terms) if along else (terms, outputs)
    buffered = x.dtype is not compute or columns.strides[1] != compute.itemsize
    room = lib.TILE_SIZE if buffered else UNBUFFERED_TILE
    if along:
        tile_terms = min(terms.size, room)
        tile_outputs = min(outputs.size, lib.MAX_TILE_OUTPUTS, room // tile_terms)
    else:  # blocks of about the square root keep both levels of a long sum short
        tile_terms = min(terms.size, max(LONG_RUN, isqrt(terms.size)), isqrt(room))
        tile_outputs = min(outputs.size, lib.MAX_TILE_OUTPUTS)
        tile_outputs = min(tile_outputs, room // tile_terms) if buffered else tile_outputs

    kept_tiles = loops.walk([outputs.over_tiles(tile_outputs), *kept])
    reduced_tiles = loops.walk([terms.over_tiles(tile_terms), *reduced])
    work = tile_outputs * total_terms  # for one tile of outputs
    parts = min(reduced_tiles["count"], work // TASK_ELEMENTS, ENOUGH_TASKS // kept_tiles["count"])
    load = loops.converter(x.dtype, compute) if buffered else None
    plan = new_plan(
        "ReductionPlan",
        "reduce",
        reduction=reduction.address,
        along=along,
        outputs=outputs.size,
        terms=terms.size,
        tile_outputs=tile_outputs,
        tile_terms=tile_terms,
        total_terms=total_terms,
        parts=max(1, parts),
        tiles_per_task=max(1, TASK_ELEMENTS // work),
        result=loops.access(0, outputs.strides[0], compute, loops.converter(compute, result.dtype)),
        operand=loops.access(rows.strides[1], columns.strides[1], compute, load),
        kept=kept_tiles,
        reduced=reduced_tiles,
    )
    return kernel_of(plan, 2)


def vector_norm(result: Layout, x: Layout, *, dims: Shape, ord: float) -> Kernel:
    """Squares are summed in float64, where those of a float64 might overflow."""
    if x.dtype.is_complex or ord not in (1, 2) or (ord == 2 and x.dtype is dtypes.float64):
        raise Unsupported
    return reduction_kernel(f"norm{ord:g}", result, x, dims)


def _folds_along(outputs: Loop, terms: Loop) -> bool:
    """Vectors follow the operand's memory, unless its runs are too short to fill them."""
    if outputs.size < FEW_OUTPUTS:
        return terms.size > outputs.size
    return terms.size >= LONG_RUN and terms.strides[1] < outputs.strides[1]


def with_dims_kept(result: Layout, x: Layout, dims: Sequence[int]) -> Layout:
    """The result with the rank of `x`. That only adds or drops dims of size 1."""
    pairs = zip(result.shape, result.strides, strict=True)
    strides = (stride for size, stride in pairs if size > 1)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return result.restrided(shape, [next(strides) if size > 1 else 0 for size in shape])
