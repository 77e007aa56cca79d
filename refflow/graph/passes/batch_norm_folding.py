"""Folds a batch norm with fixed statistics into the convolution before it.

Such a batch norm scales and shifts each channel, so it can be applied once to the convolution's
weight and bias instead of to every result.
"""

from __future__ import annotations

from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import dense
from refflow.graph.ir import Graph, Node, Uses, Value
from refflow.graph.passes.constant_folding import invariant_buffers
from refflow.ops.nn.convolution import _convolution
from refflow.ops.nn.normalization.batch_norm import _batch_norm


def fold_batch_norms(graph: Graph) -> Graph:
    uses, invariant = Uses(graph), invariant_buffers(graph)
    changes: dict[int, list[Node]] = {}
    for at, conv in enumerate(graph.nodes):
        if conv.primitive is not _convolution or not (then := uses.only_reader(conv.results[0])):
            continue
        norm = graph.nodes[then]
        if norm.primitive is not _batch_norm or norm.operands[0] != conv.results[0]:
            continue
        weights = [*conv.operands[1:], *norm.operands[1:]]
        kinds = {value.meta.dtype for value in (*conv.values, *norm.values)}
        if (
            all(value.buffer in invariant for value in weights)
            and kinds in ({dtypes.float32}, {dtypes.float64})  # 16 bits would round too much.
            and uses.are_unchanged(conv.operands, at, then)
        ):
            changes[at], changes[then] = [], _folded(conv, norm)
    return graph.replacing(changes)


def _folded(conv: Node, norm: Node) -> list[Node]:
    x, weight, bias = conv.arguments.values()
    _, mean, var, scale, shift = norm.arguments.values()
    like, attributes = weight.meta, norm.call.attributes
    zeros = Value.zeros(like.shape[:1], like)
    new_weight = Value.new(dense(like.shape, like.dtype, like.device, like.memory_order))
    new_bias = Value.new(dense(like.shape[:1], like.dtype, like.device))

    def normalise(result: Value, value: Value, centre: Value, addend: Value | None) -> Node:
        results, sample = [_as_sample(result)], _as_sample(value)
        return norm.derive(_batch_norm, results, sample, centre, var, scale, addend, **attributes)

    return [
        normalise(new_weight, weight, zeros, None),
        normalise(new_bias, bias or zeros, mean, shift),
        conv.derive(_convolution, norm.results, x, new_weight, new_bias, **conv.call.attributes),
    ]


def _as_sample(value: Value) -> Value:
    """Views a weight or a bias as a batch of one sample, whose channels are the filters."""
    meta = value.meta
    return value.restrided((1, *meta.shape), (meta.numel, *meta.strides))
