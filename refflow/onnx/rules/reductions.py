"""Primitives that work along dims: reductions, scans, softmax and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from refflow.core.tensor.metadata import Shape
from refflow.onnx.program import BOOL, INT64, Var
from refflow.onnx.rules.pointwise import sqrt
from refflow.onnx.rules.table import RULES, Context, rule
from refflow.ops.linalg import distances, vector_norms
from refflow.ops.nn import softmax
from refflow.ops.reductions import cumulative, extrema, sorting, sums, variance


def _reduce(kind: str, if_empty: float, ctx: Context, x: Var, *, dims: Shape) -> Var:
    if 0 in x.shape:  # Runtimes disagree about empty reductions.
        return ctx.program.full(ctx.shape, if_empty, ctx.dtype)
    wide = x if x.is_float and x.dtype.itemsize > ctx.dtype.itemsize else x.cast(ctx.dtype)
    return wide.widened().reduce(kind, dims, keep=len(ctx.shape) == x.ndim)


RULES.update(
    {
        sums._sum: partial(_reduce, "ReduceSum", 0),
        extrema._amax: partial(_reduce, "ReduceMax", 0),
        extrema._amin: partial(_reduce, "ReduceMin", 0),
        sums._logsumexp: partial(_reduce, "ReduceLogSumExp", -math.inf),
    }
)


@rule(sums._prod)
def _prod(ctx: Context, x: Var, *, dims: Shape) -> Var:
    """Scatters integers into their products, because `ReduceProd` does not wrap around."""
    if ctx.dtype.kind not in "iu" or ctx.program.opset < 16 or not dims or 0 in x.shape:
        return _reduce("ReduceProd", 1, ctx, x, dims=dims)
    rows = x.cast(ctx.dtype).cast(INT64).movedim(dims, 0)
    rows = rows.reshape([math.prod(rows.shape[: len(dims)]), *rows.shape[len(dims) :]])
    ones = ctx.program.full((1, *rows.shape[1:]), 1, INT64)
    made = ones.apply(
        "ScatterElements", ctx.program.full(rows.shape, 0, INT64), rows, reduction="mul"
    )
    return made.shaped(ones.shape)


@rule(sums._any)
def _any(ctx: Context, x: Var, *, dims: Shape) -> Var:
    return _reduce("ReduceMax", False, ctx, x.cast(BOOL), dims=dims)


@rule(sums._all)
def _all(ctx: Context, x: Var, *, dims: Shape) -> Var:
    return _reduce("ReduceMin", True, ctx, x.cast(BOOL), dims=dims)


@rule(sums._mean)
def _mean(ctx: Context, x: Var, *, dims: Shape) -> Var:
    if (
        x.ndim > 3
        and sorted(dims) == list(range(2, x.ndim))
        and x.dtype.itemsize <= 4
        and all(x.shape)
    ):
        return x.apply("GlobalAveragePool").shaped([*x.shape[:2], *[1] * len(dims)])
    return _reduce("ReduceMean", math.nan, ctx, x, dims=dims)


@rule(variance._var)
def _var(ctx: Context, x: Var, *, dims: Shape, freedom: float) -> Var:
    x = x.at_least_32_bits()
    deviation = x - x.reduce("ReduceMean", dims)
    squares = _reduce("ReduceSum", 0, ctx, (deviation * deviation).shaped(x.shape), dims=dims)
    return (squares / freedom).shaped(squares.shape)


@rule(variance._std)
def _std(ctx: Context, x: Var, *, dims: Shape, freedom: float) -> Var:
    variance = _var(ctx, x, dims=dims, freedom=freedom)
    return sqrt(variance).shaped(variance.shape)


@rule(vector_norms._vector_norm)
def _vector_norm(ctx: Context, x: Var, *, dims: Shape, ord: float) -> Var:
    def over(kind: str, terms: Var) -> Var:
        return _reduce(kind, 0, ctx, terms.shaped(x.shape), dims=dims)

    x = x.at_least_32_bits()
    if ord == 0:
        return over("ReduceSum", ~x.equals(0))
    kinds = {1: "ReduceSum", math.inf: "ReduceMax", -math.inf: "ReduceMin"}
    if ord in kinds:
        return over(kinds[ord], abs(x))
    if ord == 2 and dims:
        return over("ReduceL2", x)
    total = over("ReduceSum", abs(x).apply("Pow", ord))
    return total.apply("Pow", 1 / ord).shaped(total.shape)


@rule(distances._cdist)
def _cdist(ctx: Context, x: Var, y: Var, *, p: float, dims: Shape, by_product: bool) -> Var:
    rows = x.reshape([*x.shape[:-1], 1, x.shape[-1]])
    columns = y.reshape([*y.shape[:-2], 1, *y.shape[-2:]])
    gaps = (rows - columns).shaped([*ctx.shape, x.shape[-1]])
    return _vector_norm(ctx, gaps, dims=(gaps.ndim - 1,), ord=p)


def _extreme(kind: str, ctx: Context, x: Var, *, dims: Shape) -> Var:
    if len(dims) != 1:
        x, dims = x.reshape([math.prod(x.shape)]), (0,)
    (dim,), keep = dims, len(ctx.shape) == x.ndim
    (found,) = x.widened().several(kind, [INT64], axis=dim, keepdims=int(keep))
    return found.shaped([*x.shape[:dim], *[1] * keep, *x.shape[dim + 1 :]])


RULES.update(
    {extrema._argmax: partial(_extreme, "ArgMax"), extrema._argmin: partial(_extreme, "ArgMin")}
)


def _along_one(x: Var, dims: Shape, function: Callable[[Var, int], Var]) -> Var:
    """Applies a function along one dim. A 0-d tensor is treated as a vector."""
    line = x if x.ndim else x.reshape([1])
    return function(line, dims[0] if dims else 0).shaped(line.shape)


@rule(softmax._softmax)
def _softmax(ctx: Context, x: Var, *, dims: Shape) -> Var:
    return _along_one(x.cast(ctx.dtype), dims, lambda x, dim: x.apply("Softmax", axis=dim))


@rule(softmax._log_softmax)
def _log_softmax(ctx: Context, x: Var, *, dims: Shape) -> Var:
    return _along_one(x.cast(ctx.dtype), dims, lambda x, dim: x.apply("LogSoftmax", axis=dim))


@rule(cumulative._cumsum)
def _cumsum(ctx: Context, x: Var, *, dims: Shape) -> Var:
    def scan(x: Var, dim: int) -> Var:
        return x.apply("CumSum", ctx.program.full((), dim, INT64))

    return _along_one(x.cast(ctx.dtype).widened(), dims, scan)


@rule(sorting._argsort, sorting._topk_indices)
def _order(ctx: Context, x: Var, *, dim: int, descending: bool, k: int | None = None) -> Var:
    keys = (x if x.ndim else x.reshape([1])).widened()
    count = [keys.shape[dim] if k is None else k]
    found = keys.several("TopK", [keys.dtype, INT64], count, axis=dim, largest=int(descending))[1]
    return found.shaped([*keys.shape[:dim], *count, *keys.shape[dim + 1 :]])
