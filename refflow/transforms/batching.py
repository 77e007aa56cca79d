"""Runs a primitive on a batch of samples, by its own rule or by one that its declaration implies.

Operands arrive with the batch as an extra first dim, which has size 1 if the samples share them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive, Rounding
from refflow.core.dispatch.primitive_modes import region
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops.creation.factories import empty
from refflow.ops.rules import batching
from refflow.ops.rules.batching import fold, for_each_sample, unfold, with_rank
from refflow.ops.rules.result_meta import pointwise_result
from refflow.ops.shape.joining import stack
from refflow.transforms import signatures

Results = Sequence[Tensor] | None
Strategy = Callable[[Call, Sequence[Tensor], int], Results]


def run_batched(call: Call, operands: Sequence[Tensor], size: int) -> Results:
    """Returns the batched results of a call, or None if no rule covers it."""
    if not any(name in call.primitive.mutates for name in call.owners):
        for strategy in strategies(call.primitive):
            if (results := strategy(call, operands, size)) is not None:
                return results
    return None


def strategies(primitive: Primitive) -> list[Strategy]:
    """Returns the ways to batch a primitive, in the order in which they are tried."""
    found: list[Strategy] = [_own_rule] if primitive in batching.RULES else []
    has_dims = bool({"dim", "dims"} & set(primitive.attribute_names))
    if primitive.effect is not None:
        return found
    if primitive.elementwise or getattr(primitive, "describe_results", None) is pointwise_result:
        found.append(_elementwise)
    elif primitive in batching.ALONG_DIMS or (has_dims and len(primitive.operands) == 1):
        found.append(_along_dims)
    elif primitive in batching.LEADING_DIMS or primitive.rounding is Rounding.SOLVE:
        found.append(_leading_dims)
    elif signatures.has_rule(primitive):
        found.append(_folded)
    return found


def describe(primitive: Primitive) -> str:
    """Says in words how `vmap` runs a primitive."""
    if primitive.is_view:
        return "the same view of each sample"
    ways = [_DESCRIPTIONS[each] for each in strategies(primitive)]
    last = "the ops of its formula" if primitive.is_decomposition else "a loop over the samples"
    if not ways or strategies(primitive)[-1] is _folded:
        ways.append(last)
    return ", or else ".join(ways)


def batched_meta(meta: TensorMeta, size: int) -> TensorMeta:
    return meta.replace((size, *meta.shape), (max(meta.numel, 1), *meta.strides))


def _bind(
    call: Call, results: Sequence[TensorMeta], operands: Sequence[Tensor], **changed: Any
) -> Sequence[Tensor]:
    grouped = tuple(call.group(operands))
    return call.primitive.bind(tuple(results), grouped, {**call.attributes, **changed})


def _batched_results(call: Call, size: int) -> list[TensorMeta]:
    return [batched_meta(meta, size) for meta in call.results]


def _own_rule(call: Call, operands: Sequence[Tensor], size: int) -> Results:
    rule, result = batching.RULES[call.primitive], batched_meta(call.results[0], size)
    returned = rule(result, *call.group(operands), **call.attributes)
    return [returned] if isinstance(returned, Tensor) else returned


def _elementwise(call: Call, operands: Sequence[Tensor], size: int) -> Results:
    # A shared 0-d operand stays one, since it may be a number on the host beside GPU tensors.
    rank = call.results[0].ndim + 1
    aligned = [x[0] if x.shape == (1,) else with_rank(x, rank) for x in operands]
    return _bind(call, _batched_results(call, size), aligned)


def _along_dims(call: Call, operands: Sequence[Tensor], size: int) -> Results:
    name = "dims" if "dims" in call.attributes else "dim"
    dims = call.attributes[name]
    shifted = dims + (dims >= 0) if name == "dim" else tuple(dim + (dim >= 0) for dim in dims)
    expanded = [for_each_sample(x, size) for x in operands]
    if not call.inputs[0].ndim:
        shifted, expanded = 1 if name == "dim" else (1,), [x.unsqueeze(1) for x in expanded]
    # Kernels accept a 0-d result in place of one with dims of size 1, but not a batch of those.
    ones = (1,) * (expanded[0].ndim - 1)
    metas = [batched_meta(x if x.ndim else x.restrided(ones, ones), size) for x in call.results]
    results = _bind(call, metas, expanded, **{name: shifted})
    return [x if meta.ndim else x.view(size) for x, meta in zip(results, call.results, strict=True)]


def _leading_dims(call: Call, operands: Sequence[Tensor], size: int) -> Results:
    # Integer operands, such as pivots, have fewer dims of their own than the matrices.
    rank = max(x.ndim for x in operands)
    aligned = [with_rank(x, rank) if x.dtype.is_inexact else x for x in operands]
    return _bind(call, _batched_results(call, size), [for_each_sample(x, size) for x in aligned])


def _folded(call: Call, operands: Sequence[Tensor], size: int) -> Results:
    """Concatenates the samples along a dim that the primitive could also be sharded along.

    If splitting the operands along some dims splits the results, then concatenating them along
    those dims concatenates the results. So the sharding signatures double as batching rules.
    """
    options: list[tuple[int, int, list[tuple[Tensor, Any]], list[Any]]] = []
    for of_operands, of_results in signatures.signatures(call):
        pairs = list(zip(operands, of_operands, strict=True))
        is_split = all(isinstance(dim, int) or len(x) == 1 for x, dim in pairs)
        if is_split and all(isinstance(dim, int) for dim in of_results):
            copied = sum(x.numel() for x, dim in pairs if isinstance(dim, int) and len(x) != size)
            options.append((copied, len(options), pairs, of_results))
    if not options:
        return None
    _, _, pairs, dims = min(options)
    folded = [fold(x, size, dim) if isinstance(dim, int) else x[0] for x, dim in pairs]
    results = list(zip(call.results, map(int, dims), strict=True))
    metas = [_widened(meta, dim, size) for meta, dim in results]
    return [
        unfold(x, batched_meta(meta, size), dim)
        for x, (meta, dim) in zip(_bind(call, metas, folded), results, strict=True)
    ]


def _widened(meta: TensorMeta, dim: int, factor: int) -> TensorMeta:
    shape = [n * factor if at == dim else n for at, n in enumerate(meta.shape)]
    return dense(shape, meta.dtype, meta.device, None if meta.is_contiguous else meta.memory_order)


def run_loop(call: Call, operands: Sequence[Tensor], size: int) -> Sequence[Tensor]:
    """Calls the primitive on one sample after another. The profiler shows a row for this."""
    if not size:
        return [empty(0, *x.shape, dtype=x.dtype, device=x.device) for x in call.results]
    with region(f"vmap loop over {call.primitive.name}"):
        rows = [call.bind([x[at % len(x)] for x in operands]) for at in range(size)]
        return [stack(column) for column in zip(*rows, strict=True)]


_DESCRIPTIONS: dict[Strategy, str] = {
    _own_rule: "its own batching rule",
    _elementwise: "broadcasting over the batch",
    _along_dims: "one call with its dims shifted past the batch",
    _leading_dims: "one call with the batch as a leading dim",
    _folded: "one call with the samples concatenated along a dim that can be sharded",
}
