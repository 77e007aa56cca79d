"""The ways in which each primitive can run on pieces. One that has none runs on whole operands.

A rule yields signatures for one axis of the mesh: how each operand must lie, by name, and how the
results then do. An operand that a signature leaves out is `SHARED`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from refflow.core import dtypes
from refflow.core.call import Call
from refflow.core.layout import Layout, Shape
from refflow.core.primitive import Kind, Primitive, copy, uninitialised
from refflow.distributed.sharding.spreads import PARTIAL, SHARED, WHOLE, Way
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

Signature = tuple[dict[str, Any], Way | Sequence[Way]]
"""An operand that is a list has one way for all its members, or a list of ways."""

Signatures = Iterator[Signature]
Rule = Callable[..., Signatures]
"""Takes the first result's layout, and then the operands' layouts and the attributes by name."""

_RULES: dict[Primitive, list[Rule]] = {}


def rule(*primitives: Primitive) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for primitive in primitives:
            _RULES.setdefault(primitive, []).append(function)
        return function

    return register


def has_rule(primitive: Primitive) -> bool:
    return primitive in _RULES or (primitive.elementwise and not primitive.updates)


def signatures(call: Call) -> Iterator[tuple[list[Way], list[Way]]]:
    """Each with a way for every flat operand, and one for every result."""
    primitive, result = call.primitive, call.results[0]
    named = dict(zip(primitive.operands, call.operands, strict=True))
    rules = list(_RULES.get(primitive, ()))
    if (primitive.elementwise and not primitive.updates) or primitive is uninitialised:
        rules.append(lambda result, **_: _by_element(result, named))
    for each in rules:
        for wanted, made in each(result, **named, **call.attributes):
            flat: list[Way] = []
            for name in dict.fromkeys(call.owners):
                ways = wanted.get(name, SHARED)
                flat += ways if isinstance(ways, list) else [ways] * call.owners.count(name)
            results = [made] * len(call.results) if isinstance(made, int | str) else list(made)
            if PARTIAL not in results or _sums_exactly_enough(call, flat):
                yield flat, results


def _sums_exactly_enough(call: Call, ways: Sequence[Way]) -> bool:
    """Not if each term would be cast by itself, or rounded to 16 bits."""
    dtype = call.results[0].dtype
    if call.primitive.kind in (Kind.VIEW, Kind.MOVES):
        return True
    terms = (x for x, way in zip(call.inputs, ways, strict=True) if way == PARTIAL)
    is_narrow = dtype.is_inexact and dtype.to_real().itemsize < 4
    return not is_narrow and dtype is not dtypes.bool and all(x.dtype is dtype for x in terms)


def _aligned(operand: Layout | None, shape: Shape, dim: int) -> Way:
    """The operand's dim that broadcasting lines up with this dim of a shape, if it has one."""
    own = dim - len(shape) + (operand.ndim if operand else 0)
    return own if operand and own >= 0 and operand.shape[own] == shape[dim] else SHARED


def _by_element(result: Layout, operands: dict[str, Any]) -> Signatures:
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
def _linear_in_all(result: Layout, **given: Any) -> Signatures:
    yield dict.fromkeys(given, PARTIAL), PARTIAL


# Reductions and their kin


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
def _beside_dims(result: Layout, x: Layout, dims: Shape, **_: Any) -> Signatures:
    others = [dim for dim in range(x.ndim) if dim not in dims]
    for at, dim in enumerate(others):
        yield {"x": dim}, dim if result.ndim == x.ndim else at


@rule(reductions._sum, reductions._mean)
def _over_dims(result: Layout, x: Layout, dims: Shape) -> Signatures:
    for dim in dims:
        yield {"x": dim}, PARTIAL


@rule(sorting._argsort, scans._last_record, blending._blend, slicing._split, splitting._unfold)
def _beside_dim(result: Layout, x: Layout, dim: int, **_: Any) -> Signatures:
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
    yield {"a": a.ndim - 1, "b": b.ndim - 2}, PARTIAL


@rule(linear._linear)
def _linear(result: Layout, x: Layout, **_: Any) -> Signatures:
    last = x.ndim - 1
    yield from (({"x": dim}, dim) for dim in range(last))
    yield {"weight": 0, "bias": 0}, last
    yield {"x": last, "weight": 1, "bias": PARTIAL}, PARTIAL


@rule(convolution._convolution)
def _convolution(result: Layout, groups: int, **_: Any) -> Signatures:
    yield {"x": 0}, 0
    if groups == 1:
        yield {"weight": 0, "bias": 0}, 1
        yield {"x": 1, "weight": 1, "bias": PARTIAL}, PARTIAL


@rule(convolution._convolution_input)
def _transposed_convolution(result: Layout, groups: int, **_: Any) -> Signatures:
    yield {"y": 0}, 0
    if groups == 1:
        yield {"weight": 1}, 1
        yield {"y": 1, "weight": 0}, PARTIAL


@rule(attention._attention)
def _attention(result: Layout, **given: Any) -> Signatures:
    names = "query", "key", "value", "mask"
    for dim in range(result.ndim - 2):
        yield {name: _aligned(given[name], result.shape, dim) for name in names}, dim


# Layers


@rule(pooling._max_pool, blending._window_sum)
def _beside_window(result: Layout, x: Layout, window: Any) -> Signatures:
    return (({"x": dim}, dim) for dim in range(x.ndim - len(window.kernel)))


@rule(sample_normalization._group_norm)
def _by_sample(result: Layout, **_: Any) -> Signatures:
    yield {"x": 0}, 0


@rule(normalization._batch_statistics)
def _batch_statistics(result: Layout, x: Layout, **_: Any) -> Signatures:
    for dim in range(x.ndim):
        way = 0 if dim == 1 else WHOLE
        yield {"x": dim, "running_mean": way, "running_var": way}, way


@rule(normalization._batch_norm)
def _batch_norm(result: Layout, **_: Any) -> Signatures:
    vectors = dict.fromkeys(["mean", "var", "weight", "bias"], 0)
    return (({"x": dim} | (vectors if dim == 1 else {}), dim) for dim in range(result.ndim))


@rule(losses._nll)
def _class_loss(result: Layout, reduction: str, **_: Any) -> Signatures:
    if reduction != "mean":  # which is a sum, divided: see `running.py`
        yield {"logs": 0, "target": 0}, PARTIAL if reduction == "sum" else 0


@rule(recurrences.rnn_scan, recurrences.gru_scan, recurrences.lstm_scan)
def _by_sequence(result: Layout, **_: Any) -> Signatures:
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
    yield from (({"x": dim}, PARTIAL) for dim in range(first, after))


@rule(gathering.take_along, gathering._scatter, gathering._scatter_add)
def _along(result: Layout, dim: int, **operands: Layout) -> Signatures:
    for other, size in enumerate(result.shape):
        if other != dim and all(x.shape[other] == size for x in operands.values()):
            yield dict.fromkeys(operands, other), other


# Views, and others that keep the leading dims


@rule(
    complex_parts._conj,
    complex_parts._real,
    complex_parts._imag,
    complex_parts._as_real,
    complex_parts._as_complex,
    views._detach,
    embedding._one_hot,
)
def _in_place(result: Layout, x: Layout, **_: Any) -> Signatures:
    return (({"x": dim}, dim) for dim in range(min(x.ndim, result.ndim)))


@rule(views._permute)
def _permute(result: Layout, x: Layout, dims: Shape) -> Signatures:
    return (({"x": dim}, at) for at, dim in enumerate(dims))


@rule(views._expand)
def _expand(result: Layout, x: Layout, shape: Shape) -> Signatures:
    ways = ((_aligned(x, shape, dim), dim) for dim in range(len(shape)))
    return (({"x": way}, dim) for way, dim in ways if way != SHARED)


@rule(views._reshape)
def _reshape(result: Layout, x: Layout, shape: Shape, **_: Any) -> Signatures:
    """Dims that start at one place in the row-major order. `choosing.py` sees that they divide."""
    starts = {prod(shape[:dim]): dim for dim in range(len(shape)) if shape[dim] > 1}
    for dim in range(x.ndim):
        if x.shape[dim] > 1 and (start := prod(x.shape[:dim])) in starts:
            yield {"x": dim}, starts[start]


@rule(slicing._unbind)
def _unbind(result: Layout, x: Layout, dim: int) -> Signatures:
    return (({"x": other}, other - (other > dim)) for other in range(x.ndim) if other != dim)


@rule(slicing.part)
def _part(result: Layout, x: Layout, parts: Any) -> Signatures:
    dim = made = 0
    for each in (*parts, *[slice(None)] * x.ndim):
        if isinstance(each, slice) and dim < x.ndim and result.shape[made] == x.shape[dim]:
            yield {"x": dim}, made
        dim, made = dim + (each is not None), made + (not isinstance(each, int))


@rule(slicing._diagonal)
def _diagonal(result: Layout, x: Layout, rows: int, columns: int, **_: Any) -> Signatures:
    others = (dim for dim in range(x.ndim) if dim not in (rows, columns))
    return (({"x": dim}, at) for at, dim in enumerate(others))
