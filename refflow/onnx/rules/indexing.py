"""Primitives that move elements: joining, gathering and scattering."""

from __future__ import annotations

import math
from functools import partial

from refflow.core.tensor.metadata import Shape
from refflow.onnx.program import BOOL, INT64, TO_THE_END, Var, broadcast, concat
from refflow.onnx.rules.table import RULES, Context, require_opset, rule
from refflow.onnx.rules.windows import repeated
from refflow.ops.creation import ranges
from refflow.ops.indexing import primitives, scatter
from refflow.ops.nn import embedding
from refflow.ops.reductions import order_statistics, searching
from refflow.ops.shape import flipping, joining

_FIRST_OPSET = {
    "add": 16,
    "mul": 16,
    "max": 18,
    "min": 18,
}  # The first opset whose scatters have these reductions.


@rule(ranges._iota)
def _count_up(ctx: Context, *, n: int) -> Var:
    return ctx.program.arange(n).cast(ctx.dtype)


@rule(joining._cat)
def _cat(ctx: Context, xs: list[Var], *, dim: int) -> Var:
    return concat([x.cast(ctx.dtype) for x in xs if 0 not in x.shape], dim)


@rule(flipping._flip)
def _flip(ctx: Context, x: Var, *, dims: Shape) -> Var:
    backwards = [-1] * len(dims)
    if not dims or not x.ndim:
        return x
    return x.apply("Slice", backwards, [-TO_THE_END] * len(dims), dims, backwards)


@rule(embedding._one_hot)
def _one_hot(ctx: Context, x: Var, *, classes: int) -> Var:
    return x.reshape([*x.shape, 1]).equals(ctx.program.arange(classes))


@rule(searching._isin)
def _isin(ctx: Context, x: Var, tests: Var, *, invert: bool) -> Var:
    if 0 in tests.shape:
        return ctx.program.full(ctx.shape, invert, BOOL)
    row = tests.reshape([math.prod(tests.shape)]).widened()
    matches = x.reshape([*x.shape, 1]).widened().equals(row).widened()
    found = matches.reduce("ReduceMax", [x.ndim], keep=False).cast(BOOL)
    return ~found if invert else found


@rule(searching._bisect)
def _bisect(ctx: Context, rows: Var, values: Var, *, right: bool) -> Var:
    """Counts the elements of a sorted row that come before each value."""
    *batch, length = rows.shape
    if not length:
        return ctx.program.full(ctx.shape, 0, INT64)
    shape = [*batch, math.prod(values.shape) // math.prod(batch)]
    column = values.reshape([*shape, 1]).widened()
    row = rows.reshape([*batch, 1, length]).widened()
    is_before = ~row.apply("Greater" if right else "GreaterOrEqual", column)
    return is_before.cast(INT64).reduce("ReduceSum", [-1], keep=False).shaped(shape)


@rule(order_statistics._shared_value)
def _any_of(ctx: Context, x: Var, value: Var) -> Var:
    return value


@rule(primitives.gather_along)
def _take_along(ctx: Context, x: Var, index: Var, *, dim: int) -> Var:
    return x.apply("GatherElements", index, axis=dim).shaped(index.shape)


def _reducing(x: Var, reduction: str | None) -> dict[str, str]:
    if reduction is None:
        return {}
    require_opset(x, _FIRST_OPSET[reduction])
    return {"reduction": reduction}


def _scatter(reduction: str | None, ctx: Context, x: Var, index: Var, src: Var, *, dim: int) -> Var:
    if 0 in index.shape:
        return x
    values = src.cast(x.dtype).at_least_32_bits().expand(index.shape)
    made = x.cast(values.dtype).apply(
        "ScatterElements", index, values, axis=dim, **_reducing(x, reduction)
    )
    return made.shaped(x.shape)


def _stacked(indices: list[Var]) -> Var:
    """Broadcasts the indices, and stacks them along a new last dim."""
    shape = broadcast(*(index.shape for index in indices))
    columns = [index.cast(INT64).expand(shape).reshape([*shape, 1]) for index in indices]
    return concat(columns, len(shape))


@rule(primitives.index_read)
def _take(ctx: Context, x: Var, indices: list[Var], *, first: int, wraps: bool) -> Var:
    if len(indices) == 1:
        (index,) = indices
        shape = [*x.shape[:first], *index.shape, *x.shape[first + 1 :]]
        return (repeated(x, index, first) or x.apply("Gather", index, axis=first)).shaped(shape)
    places, end = _stacked(indices), first + len(indices)
    taken = x.movedim(range(first, end), 0).apply("GatherND", places)
    taken.shaped([*places.shape[:-1], *x.shape[:first], *x.shape[end:]])
    return taken.movedim(range(places.ndim - 1), first)


def _put(
    reduction: str | None,
    ctx: Context,
    x: Var,
    indices: list[Var],
    values: Var,
    *,
    first: int,
    wraps: bool,
) -> Var:
    places, end = _stacked(indices), first + len(indices)
    if 0 in places.shape:
        return x
    chosen = places.shape[:-1]
    values = values.cast(x.dtype).at_least_32_bits()
    values = values.expand([*x.shape[:first], *chosen, *x.shape[end:]])
    updates = values.movedim(range(first, first + len(chosen)), 0)
    target = x.cast(values.dtype).movedim(range(first, end), 0)
    made = target.apply("ScatterND", places, updates, **_reducing(x, reduction))
    return made.shaped(target.shape).movedim(range(len(indices)), first)


RULES.update(
    {
        scatter._scatter: partial(_scatter, None),
        scatter._scatter_add: partial(_scatter, "add"),
        primitives.scatter_product: partial(_scatter, "mul"),
        scatter._scatter_max: partial(_scatter, "max"),
        scatter._scatter_min: partial(_scatter, "min"),
        primitives.index_write: partial(_put, None),
        primitives.index_accumulate: partial(_put, "add"),
    }
)
