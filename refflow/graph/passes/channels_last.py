"""Lays out the images that pass between fused layers with their channels innermost."""

from __future__ import annotations

from refflow.core.tensor.metadata import dense
from refflow.graph.nodes import Graph, Node, Value
from refflow.graph.passes.constants import steady_buffers
from refflow.graph.passes.layers import CHANNELS_LAST, can_pack, has_channels_last
from refflow.graph.passes.uses import Uses
from refflow.ops.nn.convolution import _convolution
from refflow.ops.nn.interpolation_taps import resize
from refflow.ops.nn.normalization.batch_norm import _batch_norm
from refflow.ops.nn.pooling.max_pooling import _max_pool
from refflow.ops.nn.resampling import _resample, _window_sum
from refflow.ops.shape.joining import _cat

_TAKE_ANY_LAYOUT = _convolution, _batch_norm, _max_pool, _window_sum, _resample, resize, _cat


def put_channels_last(graph: Graph) -> Graph:
    """The order starts at each convolution that will be packed, and spreads to what follows."""
    uses, steady = Uses(graph), steady_buffers(graph)
    changed: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        starts = node.primitive is _convolution and can_pack(node, steady)
        spreads = _takes_any_meta(node) and any(x in changed for x in node.operands)
        if (starts or spreads) and all(
            x.meta.ndim == 4 and uses.is_private(x) for x in node.results
        ):
            changed |= {x: _channels_last(x) for x in node.results}
        nodes.append(node.on([changed.get(value, value) for value in node.values]))
    return graph.with_nodes(nodes)


def _takes_any_meta(node: Node) -> bool:
    return node.primitive.elementwise or node.primitive in _TAKE_ANY_LAYOUT


def _channels_last(value: Value) -> Value:
    if has_channels_last(value):
        return value
    like = value.meta
    return value._replace(meta=dense(like.shape, like.dtype, like.device, CHANNELS_LAST))
