"""Gives the images that pass between fused layers the channels-last memory format."""

from __future__ import annotations

from refflow.core.tensor.metadata import dense
from refflow.graph.ir import Graph, Node, Uses, Value
from refflow.graph.passes.constant_folding import invariant_buffers
from refflow.graph.passes.layer_fusion import CHANNELS_LAST, can_pack, has_channels_last
from refflow.ops.nn.convolution import _convolution
from refflow.ops.nn.interpolation_taps import resize
from refflow.ops.nn.normalization.batch_norm import _batch_norm
from refflow.ops.nn.pooling.max_pooling import _max_pool
from refflow.ops.nn.resampling import _resample, _window_sum
from refflow.ops.shape.joining import _cat

_TAKE_ANY_STRIDES = _convolution, _batch_norm, _max_pool, _window_sum, _resample, resize, _cat


def use_channels_last(graph: Graph) -> Graph:
    """Starts the format at each convolution that will be packed, and propagates it."""
    uses, invariant = Uses(graph), invariant_buffers(graph)
    changed: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        starts = node.primitive is _convolution and can_pack(node, invariant)
        spreads = _takes_any_strides(node) and any(x in changed for x in node.operands)
        if (starts or spreads) and all(
            x.meta.ndim == 4 and uses.is_private(x) for x in node.results
        ):
            changed |= {x: _channels_last(x) for x in node.results}
        nodes.append(node.with_values([changed.get(value, value) for value in node.values]))
    return graph.with_nodes(nodes)


def _takes_any_strides(node: Node) -> bool:
    return node.primitive.elementwise or node.primitive in _TAKE_ANY_STRIDES


def _channels_last(value: Value) -> Value:
    if has_channels_last(value):
        return value
    like = value.meta
    return value._replace(meta=dense(like.shape, like.dtype, like.device, CHANNELS_LAST))
