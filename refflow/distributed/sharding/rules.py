"""The sbp signatures of each primitive. A primitive without any runs on broadcast operands.

A signature says, for one axis of the mesh, which sbp each operand must have and which sbp the
results then have. An operand that a signature does not name is `BROADCAST_PARTIAL_GRAD`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from refflow.core import dtypes
from refflow.core.call import Call
from refflow.core.layout import Layout, Shape
from refflow.core.primitive import Kind, Primitive, copy, uninitialised
from refflow.distributed.sharding.spec import (
    BROADCAST,
    BROADCAST_PARTIAL_GRAD,
    PARTIAL_SUM,
    AxisSbp,
)
from refflow.ops import (
    arithmetic,
    complex_parts,
    extrema,
    fft_primitives,
    gathering,
    joining,
    matmul,
    reductions,
    scans,
    slicing,
    sorting,
    splitting,
    statistics,
    views,
)
from refflow.ops.linalg import vector_norms
from refflow.ops.nn import (
    attention,
    blending,
    convolution,
    embedding,
    linear,
    losses,
    normalization,
    pooling,
    recurrences,
    sample_normalization,
    softmax,
)

Signature = tuple[dict[str, Any], AxisSbp | Sequence[AxisSbp]]
"""The operands' sbps by name, and the results' sbp.

An operand that is a list has either one sbp for all its members or a list of them.
"""

Signatures = Iterator[Signature]
Rule = Callable[..., Signatures]
"""A rule takes the first result's layout, then the operands' layouts and attributes by name."""

_RULES: dict[Primitive, list[Rule]] = {}


def rule(*primitives: Primitive) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for primitive in primitives:
            _RULES.setdefault(primitive, []).append(function)
        return function

    return register


def has_rule(primitive: Primitive) -> bool:
    return primitive in _RULES or (primitive.elementwise and not primitive.updates)


def signatures(call: Call) -> Iterator[tuple[list[AxisSbp], list[AxisSbp]]]:
    """Yields each signature of a call, with one sbp for every flat operand and every result."""
    primitive, result = call.primitive, call.results[0]
    named = dict(zip(primitive.operands, call.operands, strict=True))
    rules = list(_RULES.get(primitive, ()))
    if (primitive.elementwise and not primitive.updates) or primitive is uninitialised:
        rules.append(lambda result, **_: _elementwise(result, named))
    for each in rules:
        for by_operand, of_results in each(result, **named, **call.attributes):
            flat: list[AxisSbp] = []
            for name in dict.fromkeys(call.owners):
                sbps = by_operand.get(name, BROADCAST_PARTIAL_GRAD)
                flat += sbps if isinstance(sbps, list) else [sbps] * call.owners.count(name)
            if isinstance(of_results, int | str):
                of_results = [of_results] * len(call.results)
            results = list(of_results)
            if PARTIAL_SUM not in results or _keeps_precision(call, flat):
                yield flat, results


def _keeps_precision(call: Call, sbps: Sequence[AxisSbp]) -> bool:
    """Whether the result may be a partial sum.

    It may not if each term would be cast separately, or be rounded to 16 bits.
    """
    dtype = call.results[0].dtype
    if call.primitive.kind in (Kind.VIEW, Kind.MOVES):
        return True
    terms = (x for x, sbp in zip(call.inputs, sbps, strict=True) if sbp == PARTIAL_SUM)
    is_narrow = dtype.is_inexact and dtype.to_real().itemsize < 4
    return not is_narrow and dtype is not dtypes.bool and all(x.dtype is dtype for x in terms)


def _aligned(operand: Layout | None, shape: Shape, dim: int) -> AxisSbp:
    """Returns the split of the operand that broadcasting aligns with `dim` of `shape`, if any."""
    at = dim - len(shape) + (operand.ndim if operand else 0)
    return at if operand and at >= 0 and operand.shape[at] == shape[dim] else BROADCAST_PARTIAL_GRAD


def _elementwise(result: Layout, operands: dict[str, Any]) -> Signatures:
    for dim in range(result.ndim):
        yield {name: _aligned(x, result.shape, dim) for name, x in operands.items()}, dim


@rule(
    arithmetic._add,
    arithmetic._sub,
    arithmetic._neg,
    copy,
    reductions._sum,
    reductions._mean,
    joining._cat,
)
@rule(
    complex_parts._conj,
    complex_parts._real,
    complex_parts._imag,
    complex_parts._as_real,
    complex_parts._as_complex,
    slicing.part,
    slicing._split,
    slicing._unbind,
    slicing._diagonal,
)
@rule(views._detach, views._reshape, views._permute, views._expand, splitting._unfold)
def _linear_in_all_operands(result: Layout, **operands: Any) -> Signatures:
    yield dict.fromkeys(operands, PARTIAL_SUM), PARTIAL_SUM


# Reductions and other ops along dims


@rule(
    reductions._sum,
    reductions._mean,
    reductions._prod,
    reductions._var,
    reductions._std,
    reductions._logsumexp,
    vector_norms._vector_norm,
    extrema._amax,
    extrema._amin,
    extrema._argmax,
    extrema._argmin,
    reductions._any,
    reductions._all,
    statistics._xor,
)
@rule(
    scans._cumsum,
    scans._cumprod,
    scans._logcumsumexp,
    softmax._softmax,
    softmax._log_softmax,
    sample_normalization._layer_norm,
    sample_normalization._rms_norm,
    joining._flip,
)
@rule(fft_primitives._dft, fft_primitives._real_dft, fft_primitives._inverse_real_dft)
def _split_other_dims(result: Layout, x: Layout, dims: Shape, **_: Any) -> Signatures:
    others = [dim for dim in range(x.ndim) if dim not in dims]
    for at, dim in enumerate(others):
        yield {"x": dim}, dim if result.ndim == x.ndim else at


@rule(reductions._sum, reductions._mean)
def _split_reduced_dims(result: Layout, x: Layout, dims: Shape) -> Signatures:
    for dim in dims:
        yield {"x": dim}, PARTIAL_SUM


@rule(sorting._argsort, scans._last_record, blending._blend, slicing._split, splitting._unfold)
def _split_other_than_dim(result: Layout, x: Layout, dim: int, **_: Any) -> Signatures:
    return (({"x": other}, other) for other in range(x.ndim) if other != dim)


@rule(joining._cat)
def _cat(result: Layout, xs: Any, dim: int) -> Signatures:
    return (({"xs": other}, other) for other in range(result.ndim) if other != dim)


# Products


@rule(matmul._matmul)
def _matmul(result: Layout, a: Layout, b: Layout) -> Signatures:
    for dim in range(result.ndim - 2):
        yield {"a": _aligned(a, result.shape, dim), "b": _aligned(b, result.shape, dim)}, dim
    yield {"a": a.ndim - 2}, result.ndim - 2
    yield {"b": b.ndim - 1}, result.ndim - 1
    yield {"a": a.ndim - 1, "b": b.ndim - 2}, PARTIAL_SUM


@rule(linear._linear)
def _linear(result: Layout, x: Layout, **_: Any) -> Signatures:
    last = x.ndim - 1
    yield from (({"x": dim}, dim) for dim in range(last))
    yield {"weight": 0, "bias": 0}, last
    yield {"x": last, "weight": 1, "bias": PARTIAL_SUM}, PARTIAL_SUM


@rule(convolution._convolution)
def _convolution(result: Layout, groups: int, **_: Any) -> Signatures:
    yield {"x": 0}, 0
    if groups == 1:
        yield {"weight": 0, "bias": 0}, 1
        yield {"x": 1, "weight": 1, "bias": PARTIAL_SUM}, PARTIAL_SUM


@rule(convolution._convolution_input)
def _transposed_convolution(result: Layout, groups: int, **_: Any) -> Signatures:
    yield {"y": 0}, 0
    if groups == 1:
        yield {"weight": 1}, 1
        yield {"y": 1, "weight": 0}, PARTIAL_SUM


@rule(attention._attention)
def _attention(result: Layout, **operands: Any) -> Signatures:
    names = "query", "key", "value", "mask"
    for dim in range(result.ndim - 2):
        yield {name: _aligned(operands[name], result.shape, dim) for name in names}, dim


# Layers


@rule(pooling._max_pool, blending._window_sum)
def _split_outside_window(result: Layout, x: Layout, window: Any) -> Signatures:
    return (({"x": dim}, dim) for dim in range(x.ndim - len(window.kernel)))


@rule(sample_normalization._group_norm)
def _split_batch(result: Layout, **_: Any) -> Signatures:
    yield {"x": 0}, 0


@rule(normalization._batch_statistics)
def _batch_statistics(result: Layout, x: Layout, **_: Any) -> Signatures:
    for dim in range(x.ndim):
        sbp = 0 if dim == 1 else BROADCAST
        yield {"x": dim, "running_mean": sbp, "running_var": sbp}, sbp


@rule(normalization._batch_norm)
def _batch_norm(result: Layout, **_: Any) -> Signatures:
    vectors = dict.fromkeys(["mean", "var", "weight", "bias"], 0)
    return (({"x": dim} | (vectors if dim == 1 else {}), dim) for dim in range(result.ndim))


@rule(losses._nll)
def _nll(result: Layout, reduction: str, **_: Any) -> Signatures:
    if reduction != "mean":  # `interpreter.py` computes the mean from the sum.
        yield {"logs": 0, "target": 0}, PARTIAL_SUM if reduction == "sum" else 0


@rule(recurrences.rnn_scan, recurrences.gru_scan, recurrences.lstm_scan)
def _split_sequences(result: Layout, **_: Any) -> Signatures:
    yield {"x": 1, "h": 0, "c": 0}, 1


# Indexing. An embedding is a `take`.


@rule(gathering.take)
def _take(result: Layout, x: Layout, indices: Any, first: int, **_: Any) -> Signatures:
    growth, after = result.ndim - x.ndim, first + len(indices)
    yield from (({"x": dim}, dim) for dim in range(first))
    yield from (({"x": dim}, dim + growth) for dim in range(after, x.ndim))
    chosen = result.shape[first : after + growth]
    for dim in range(len(chosen)):
        yield {"indices": [_aligned(index, chosen, dim) for index in indices]}, first + dim
    yield from (({"x": dim}, PARTIAL_SUM) for dim in range(first, after))


@rule(gathering.take_along, gathering._scatter, gathering._scatter_add)
def _gather_or_scatter(result: Layout, dim: int, **operands: Layout) -> Signatures:
    for other, size in enumerate(result.shape):
        if other != dim and all(x.shape[other] == size for x in operands.values()):
            yield dict.fromkeys(operands, other), other


# Views, and other primitives that keep the leading dims


@rule(
    complex_parts._conj,
    complex_parts._real,
    complex_parts._imag,
    complex_parts._as_real,
    complex_parts._as_complex,
    views._detach,
    embedding._one_hot,
)
def _keeps_leading_dims(result: Layout, x: Layout, **_: Any) -> Signatures:
    return (({"x": dim}, dim) for dim in range(min(x.ndim, result.ndim)))


@rule(views._permute)
def _permute(result: Layout, x: Layout, dims: Shape) -> Signatures:
    return (({"x": dim}, at) for at, dim in enumerate(dims))


@rule(views._expand)
def _expand(result: Layout, x: Layout, shape: Shape) -> Signatures:
    sbps = ((_aligned(x, shape, dim), dim) for dim in range(len(shape)))
    return (({"x": sbp}, dim) for sbp, dim in sbps if sbp != BROADCAST_PARTIAL_GRAD)


@rule(views._reshape)
def _reshape(result: Layout, x: Layout, shape: Shape, **_: Any) -> Signatures:
    """A split carries over between dims that have the same number of elements before them.

    `propagation.py` checks that the boundaries of their shards match.
    """
    starts = {prod(shape[:dim]): dim for dim in range(len(shape)) if shape[dim] > 1}
    for dim in range(x.ndim):
        if x.shape[dim] > 1 and (start := prod(x.shape[:dim])) in starts:
            yield {"x": dim}, starts[start]


@rule(slicing._unbind)
def _unbind(result: Layout, x: Layout, dim: int) -> Signatures:
    return (({"x": other}, other - (other > dim)) for other in range(x.ndim) if other != dim)


@rule(slicing.part)
def _part(result: Layout, x: Layout, parts: Any) -> Signatures:
    dim = result_dim = 0
    for each in (*parts, *[slice(None)] * x.ndim):
        if isinstance(each, slice) and dim < x.ndim and result.shape[result_dim] == x.shape[dim]:
            yield {"x": dim}, result_dim
        dim, result_dim = dim + (each is not None), result_dim + (not isinstance(each, int))


@rule(slicing._diagonal)
def _diagonal(result: Layout, x: Layout, rows: int, columns: int, **_: Any) -> Signatures:
    others = (dim for dim in range(x.ndim) if dim not in (rows, columns))
    return (({"x": dim}, at) for at, dim in enumerate(others))
