"""Plans for matrix products, csrc/kernels/matmul.c."""

from __future__ import annotations

from typing import Any

from refflow._fast import loops
from refflow._fast.native import Plan, new_plan
from refflow._fast.staging import as_float32, staged
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.core.loops import Loop, continues, loops_of

C, FIRST, SECOND, BIAS = range(4)  # the arrays, in the order that a loop has their strides
FLOAT = 4  # bytes


def matmul(result: Layout, a: Layout, b: Layout, bias: Layout | None = None) -> Kernel:
    """`a @ b + bias`, for two or more dims each. Batch dims and the bias broadcast."""
    given = [result, a, b] if bias is None else [result, a, b, bias]
    wanted = [as_float32(layout) for layout in given]
    return staged(_plan(*wanted), given, wanted)


def linear(result: Layout, x: Layout, weight: Layout, bias: Layout | None) -> Kernel:
    if x.ndim == 1:
        result, x = _unsqueezed(result, 1), _unsqueezed(x, 1)
    return matmul(result, x, transposed(weight), bias)


def _plan(result: Layout, a: Layout, b: Layout, bias: Layout | None = None) -> Plan:
    # A product is a sum over the dims (batch..., rows, columns, depth), each array lacking one.
    shape = (*result.shape, a.shape[-1])
    no_bias = result.restrided((), ())
    spread = [_unsqueezed(result, 0), _unsqueezed(a, 1), _unsqueezed(transposed(b), 2)]
    *batch, rows, columns, depth = loops_of(shape, [*spread, _unsqueezed(bias or no_bias, 0)])

    batch = loops.coalesce(batch, leader=C)
    # A batch that shares its second factor is just more rows.
    if batch and not batch[0].strides[SECOND]:
        if rows.size == 1:
            rows = batch.pop(0)
        elif continues(rows, batch[0]):
            rows = Loop(rows.size * batch.pop(0).size, rows.strides)

    as_given = _fields(rows, columns, depth, FIRST, SECOND)
    swapped = _fields(columns, rows, depth, SECOND, FIRST)  # C^T = B^T A^T
    fields = min(as_given, swapped, key=_cost)
    return new_plan("MatmulPlan", "matmul", batch=loops.walk(batch), **fields)


def transposed(layout: Layout) -> Layout:
    *batch, rows, columns = range(layout.ndim)
    order = [*batch, columns, rows]
    return layout.restrided([layout.shape[d] for d in order], [layout.strides[d] for d in order])


def _unsqueezed(layout: Layout, dims_after: int) -> Layout:
    shape, strides = list(layout.shape), list(layout.strides)
    at = layout.ndim - dims_after
    shape.insert(at, 1)
    strides.insert(at, 0)
    return layout.restrided(shape, strides)


def _fields(rows: Loop, columns: Loop, depth: Loop, a: int, b: int) -> dict[str, Any]:
    def strides(down: Loop, across: Loop, array: int) -> tuple[int, int]:
        """In elements. A row of one element counts as dense."""
        return down.strides[array] // FLOAT, across.strides[array] // FLOAT or int(across.size == 1)

    return {
        "rows": rows.size,
        "columns": columns.size,
        "depth": depth.size,
        "swap_operands": a == SECOND,
        "c": strides(rows, columns, C),
        "a": strides(rows, depth, a),
        "b": strides(depth, columns, b),
        "bias": strides(rows, columns, BIAS),
    }


def _cost(fields: dict[str, Any]) -> float:
    """Roughly, the cycles spent on moving numbers: all but the multiplications themselves."""
    rows, columns, depth = fields["rows"], fields["columns"], fields["depth"]
    copying_a = 0 if fields["a"][1] == 1 else rows * depth
    packing_b = depth * columns * (0.4 if fields["b"][1] == 1 else 1)
    scattering_c = 0 if fields["c"][1] == 1 else 3 * rows * columns * (1 + depth // 512)
    # Columns short of a vector are summed across lanes, or are padded if there is little depth.
    ragged_edge = rows * min(6 * (columns % 16), depth) if columns % 16 else 0
    return float(copying_a + packing_b + scattering_c + ragged_edge)
