"""The dims along which each primitive can be split, which sharding and `vmap` both rely on.

A signature says, for one axis of a mesh, which sbp each operand must have and which sbp the results
then have. An operand that a signature does not name is `BROADCAST_PARTIAL_GRAD`. A primitive
without any signature runs on broadcast operands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive, Rounding, uninitialised
from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.ops.indexing import primitives, scatter
from refflow.ops.linalg import matmul, vector_norms
from refflow.ops.nn import attention, convolution, embedding, linear, resampling, rnn_scans, softmax
from refflow.ops.nn.losses import classification
from refflow.ops.nn.normalization import batch_norm, group_norm, layer_norm
from refflow.ops.nn.pooling import max_pooling
from refflow.ops.pointwise import complex_numbers
from refflow.ops.reductions import cumulative, extrema, sorting, sums, variance
from refflow.ops.shape import (
    broadcasting,
    diagonals,
    flipping,
    joining,
    slicing,
    splitting,
    transposing,
    views,
)
from refflow.ops.signal import fft_primitives

AxisSbp = int | str
"""The sbp along one mesh axis: either the dim that is split, or one of the names below."""

BROADCAST, PARTIAL_SUM = "broadcast", "partial_sum"
BROADCAST_PARTIAL_GRAD = "broadcast_partial_grad"
"""Broadcast values whose gradient is a partial sum.

Each rank uses them for a different part of the work, as with the weights in data parallelism.
"""

Signature = tuple[dict[str, Any], AxisSbp | Sequence[AxisSbp]]
"""The operands' sbps by name, and the results' sbp.

An operand that is a list has either one sbp for all its members or a list of them.
"""

Signatures = Iterator[Signature]
Rule = Callable[..., Signatures]
"""A rule takes the first result's metadata, then the operands' metadata and attributes by name."""

_RULES: dict[Primitive, list[Rule]] = {}


def rule(*primitives: Primitive) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for primitive in primitives:
            _RULES.setdefault(primitive, []).append(function)
        return function

    return register


def has_rule(primitive: Primitive) -> bool:
    return primitive in _RULES or (primitive.elementwise and not primitive.mutates)


def signatures(call: Call) -> Iterator[tuple[list[AxisSbp], list[AxisSbp]]]:
    """Yields each signature of a call, with one sbp for every flat operand and every result."""
    primitive, result = call.primitive, call.results[0]
    named = dict(zip(primitive.operands, call.operands, strict=True))
    rules = list(_RULES.get(primitive, ()))
    if (primitive.elementwise and not primitive.mutates) or primitive is uninitialised:
        rules.append(lambda result, **_: _elementwise(result, named))
    if primitive.operands in primitive.linear_in and primitive is not views._as_strided:
        rules.append(_linear_in_all_operands)  # `as_strided` would see a shard's own memory.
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
    if call.primitive.rounding is Rounding.EXACT:
        return True
    terms = (x for x, sbp in zip(call.inputs, sbps, strict=True) if sbp == PARTIAL_SUM)
    is_narrow = dtype.is_inexact and dtype.to_real().itemsize < 4
    return not is_narrow and dtype is not dtypes.bool and all(x.dtype is dtype for x in terms)


def _aligned(operand: TensorMeta | None, shape: Shape, dim: int) -> AxisSbp:
    """Returns the split of the operand that broadcasting aligns with `dim` of `shape`, if any."""
    at = dim - len(shape) + (operand.ndim if operand else 0)
    return at if operand and at >= 0 and operand.shape[at] == shape[dim] else BROADCAST_PARTIAL_GRAD


def _elementwise(result: TensorMeta, operands: dict[str, Any]) -> Signatures:
    for dim in range(result.ndim):
        yield {name: _aligned(x, result.shape, dim) for name, x in operands.items()}, dim


def _linear_in_all_operands(result: TensorMeta, **operands: Any) -> Signatures:
    yield dict.fromkeys(operands, PARTIAL_SUM), PARTIAL_SUM


# Reductions and other ops along dims


@rule(
    sums._sum,
    sums._mean,
    sums._prod,
    variance._var,
    variance._std,
    sums._logsumexp,
    vector_norms._vector_norm,
    extrema._amax,
    extrema._amin,
    extrema._argmax,
    extrema._argmin,
    sums._any,
    sums._all,
    sums._xor,
)
@rule(
    cumulative._cumsum,
    cumulative._cumprod,
    cumulative._logcumsumexp,
    softmax._softmax,
    softmax._log_softmax,
    layer_norm._layer_norm,
    layer_norm._rms_norm,
    flipping._flip,
)
@rule(fft_primitives._dft, fft_primitives._real_dft, fft_primitives._inverse_real_dft)
def _split_other_dims(result: TensorMeta, x: TensorMeta, dims: Shape, **_: Any) -> Signatures:
    others = [dim for dim in range(x.ndim) if dim not in dims]
    for at, dim in enumerate(others):
        yield {"x": dim}, dim if result.ndim == x.ndim else at


@rule(sums._sum, sums._mean)
def _split_reduced_dims(result: TensorMeta, x: TensorMeta, dims: Shape) -> Signatures:
    for dim in dims:
        yield {"x": dim}, PARTIAL_SUM


@rule(
    sorting._argsort,
    cumulative._argcummax,
    resampling._resample,
    splitting._split,
    splitting._unfold,
)
def _split_other_than_dim(result: TensorMeta, x: TensorMeta, dim: int, **_: Any) -> Signatures:
    return (({"x": other}, other) for other in range(x.ndim) if other != dim)


@rule(joining._cat)
def _cat(result: TensorMeta, xs: Any, dim: int) -> Signatures:
    return (({"xs": other}, other) for other in range(result.ndim) if other != dim)


# Products


@rule(matmul._matmul)
def _matmul(result: TensorMeta, a: TensorMeta, b: TensorMeta) -> Signatures:
    for dim in range(result.ndim - 2):
        yield {"a": _aligned(a, result.shape, dim), "b": _aligned(b, result.shape, dim)}, dim
    yield {"a": a.ndim - 2}, result.ndim - 2
    yield {"b": b.ndim - 1}, result.ndim - 1
    yield {"a": a.ndim - 1, "b": b.ndim - 2}, PARTIAL_SUM


@rule(linear._linear)
def _linear(result: TensorMeta, x: TensorMeta, **_: Any) -> Signatures:
    last = x.ndim - 1
    yield from (({"x": dim}, dim) for dim in range(last))
    yield {"weight": 0, "bias": 0}, last
    yield {"x": last, "weight": 1, "bias": PARTIAL_SUM}, PARTIAL_SUM


@rule(convolution._convolution)
def _convolution(result: TensorMeta, groups: int, **_: Any) -> Signatures:
    yield {"x": 0}, 0
    if groups == 1:
        yield {"weight": 0, "bias": 0}, 1
        yield {"x": 1, "weight": 1, "bias": PARTIAL_SUM}, PARTIAL_SUM


@rule(convolution._convolution_input)
def _transposed_convolution(result: TensorMeta, groups: int, **_: Any) -> Signatures:
    yield {"y": 0}, 0
    if groups == 1:
        yield {"weight": 1}, 1
        yield {"y": 1, "weight": 0}, PARTIAL_SUM


@rule(attention._attention)
def _attention(result: TensorMeta, **operands: Any) -> Signatures:
    names = "query", "key", "value", "mask"
    for dim in range(result.ndim - 2):
        yield {name: _aligned(operands[name], result.shape, dim) for name in names}, dim


# Layers


@rule(max_pooling._max_pool, resampling._window_sum)
def _split_outside_window(result: TensorMeta, x: TensorMeta, window: Any) -> Signatures:
    return (({"x": dim}, dim) for dim in range(x.ndim - len(window.kernel)))


@rule(group_norm._group_norm)
def _split_batch(result: TensorMeta, **_: Any) -> Signatures:
    yield {"x": 0}, 0


@rule(batch_norm._batch_statistics)
def _batch_statistics(result: TensorMeta, x: TensorMeta, **_: Any) -> Signatures:
    for dim in range(x.ndim):
        sbp = 0 if dim == 1 else BROADCAST
        yield {"x": dim, "running_mean": sbp, "running_var": sbp}, sbp


@rule(batch_norm._batch_norm)
def _batch_norm(result: TensorMeta, **_: Any) -> Signatures:
    vectors = dict.fromkeys(["mean", "var", "weight", "bias"], 0)
    return (({"x": dim} | (vectors if dim == 1 else {}), dim) for dim in range(result.ndim))


@rule(classification._nll)
def _nll(result: TensorMeta, reduction: str, **_: Any) -> Signatures:
    if reduction != "mean":  # `interpreter.py` computes the mean from the sum.
        yield {"logs": 0, "target": 0}, PARTIAL_SUM if reduction == "sum" else 0


@rule(rnn_scans.rnn_scan, rnn_scans.gru_scan, rnn_scans.lstm_scan)
def _split_sequences(result: TensorMeta, **_: Any) -> Signatures:
    yield {"x": 1, "h": 0, "c": 0}, 1


# Indexing. An embedding is a `take`.


@rule(primitives.index_read)
def _take(result: TensorMeta, x: TensorMeta, indices: Any, first: int, **_: Any) -> Signatures:
    growth, after = result.ndim - x.ndim, first + len(indices)
    yield from (({"x": dim}, dim) for dim in range(first))
    yield from (({"x": dim}, dim + growth) for dim in range(after, x.ndim))
    chosen = result.shape[first : after + growth]
    for dim in range(len(chosen)):
        yield {"indices": [_aligned(index, chosen, dim) for index in indices]}, first + dim
    yield from (({"x": dim}, PARTIAL_SUM) for dim in range(first, after))


@rule(primitives.gather_along, scatter._scatter, scatter._scatter_add)
def _gather_or_scatter(result: TensorMeta, dim: int, **operands: TensorMeta) -> Signatures:
    for other, size in enumerate(result.shape):
        if other != dim and all(x.shape[other] == size for x in operands.values()):
            yield dict.fromkeys(operands, other), other


# Views, and other primitives that keep the leading dims


@rule(
    complex_numbers._conj,
    complex_numbers._real,
    complex_numbers._imag,
    complex_numbers._as_real,
    complex_numbers._as_complex,
    views._detach,
    embedding._one_hot,
)
def _keeps_leading_dims(result: TensorMeta, x: TensorMeta, **_: Any) -> Signatures:
    return (({"x": dim}, dim) for dim in range(min(x.ndim, result.ndim)))


@rule(transposing._permute)
def _permute(result: TensorMeta, x: TensorMeta, dims: Shape) -> Signatures:
    return (({"x": dim}, at) for at, dim in enumerate(dims))


@rule(broadcasting._expand)
def _expand(result: TensorMeta, x: TensorMeta, shape: Shape) -> Signatures:
    sbps = ((_aligned(x, shape, dim), dim) for dim in range(len(shape)))
    return (({"x": sbp}, dim) for sbp, dim in sbps if sbp != BROADCAST_PARTIAL_GRAD)


@rule(views._reshape)
def _reshape(result: TensorMeta, x: TensorMeta, shape: Shape, **_: Any) -> Signatures:
    """A split carries over between dims that have the same number of elements before them.

    `propagation.py` checks that the boundaries of their shards match.
    """
    starts = {prod(shape[:dim]): dim for dim in range(len(shape)) if shape[dim] > 1}
    for dim in range(x.ndim):
        if x.shape[dim] > 1 and (start := prod(x.shape[:dim])) in starts:
            yield {"x": dim}, starts[start]


@rule(splitting._unbind)
def _unbind(result: TensorMeta, x: TensorMeta, dim: int) -> Signatures:
    return (({"x": other}, other - (other > dim)) for other in range(x.ndim) if other != dim)


@rule(slicing.basic_index)
def _part(result: TensorMeta, x: TensorMeta, parts: Any) -> Signatures:
    dim = result_dim = 0
    for each in (*parts, *[slice(None)] * x.ndim):
        if isinstance(each, slice) and dim < x.ndim and result.shape[result_dim] == x.shape[dim]:
            yield {"x": dim}, result_dim
        dim, result_dim = dim + (each is not None), result_dim + (not isinstance(each, int))


@rule(diagonals._diagonal)
def _diagonal(result: TensorMeta, x: TensorMeta, rows: int, columns: int, **_: Any) -> Signatures:
    others = (dim for dim in range(x.ndim) if dim not in (rows, columns))
    return (({"x": dim}, at) for at, dim in enumerate(others))
