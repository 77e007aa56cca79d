"""`cat` and `flip`, as copies that start somewhere within their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from refflow._fast.loops import TASK_ELEMENTS
from refflow._fast.native import Plan, ffi, kernel_of, new_plan
from refflow._fast.pointwise import copy_plan
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape
from refflow.core.loops import Loop, loops_of


def cat(result: Layout, xs: Sequence[Layout], *, dim: int) -> Kernel:
    plans = {x: copy_plan(loops_of(x.shape, [result, x]), result, x) for x in set(xs)}
    step = result.strides[dim] * result.dtype.itemsize
    starts = accumulate((x.shape[dim] * step for x in xs), initial=0)
    return _pieces(result, [(plans[x], start, 0) for x, start in zip(xs, starts, strict=False)])


def flip(result: Layout, x: Layout, *, dims: Shape) -> Kernel:
    """Reads backwards from the far end."""
    all_loops, start = loops_of(x.shape, [result, x]), 0
    for dim in dims:
        size, (to, source) = all_loops[dim]
        all_loops[dim] = Loop(size, (to, -source))
        start += (size - 1) * source
    return _pieces(result, [(copy_plan(all_loops, result, x), 0, start)])


def _pieces(result: Layout, pieces: list[tuple[Plan, int, int]]) -> Kernel:
    """Threads share the pieces if they are small, and else the tiles of each in turn."""
    count, array = len(pieces), ffi.new("Piece[]", pieces)
    per_task = TASK_ELEMENTS * count // result.numel or count
    plan = new_plan("PiecesPlan", "copy_pieces", count=count, per_task=per_task, pieces=array)
    kernel = kernel_of(plan, 1 + count)
    vars(kernel)["pieces"] = array, pieces  # the plan only points to them
    return kernel
