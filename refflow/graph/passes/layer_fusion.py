"""Layer fusion joins a convolution or a linear layer with its bias, residual and activation.

The layer's weight must be invariant, because nodes in the prelude pack it for the kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod

from refflow.core.dispatch.primitive import copy
from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import dense
from refflow.graph.ir import Buffer, Graph, Node, Uses, Value
from refflow.graph.passes.constant_folding import invariant_buffers
from refflow.graph.passes.pointwise_fusion import as_links, can_link
from refflow.ops.fusions import _layer
from refflow.ops.linalg.matmul import _matmul
from refflow.ops.nn.convolution import _convolution
from refflow.ops.nn.linear import _linear
from refflow.ops.pointwise.arithmetic import _add
from refflow.ops.rules.windows import Window

CHANNELS_LAST = 1, 3, 2, 0
_ONE_PIXEL = Window((1, 1), (1, 1), (0, 0), (1, 1))


def has_channels_last(image: Value) -> bool:
    return image.meta.is_dense_in(CHANNELS_LAST)


def can_pack(node: Node, invariant: set[Buffer]) -> bool:
    if node.primitive not in (_convolution, _linear, _matmul) or not node.backend.panel_width:
        return False
    result, x, weight, *bias = node.values
    if any(each.dtype is not dtypes.float32 or not each.numel for each in node.call.metas):
        return False
    if node.primitive is _convolution:
        fits = x.meta.ndim == 4 and node.call.attributes["groups"] == 1
    else:
        filters = result.meta.shape[-1:]
        has_rows = x.meta.is_contiguous and result.meta.is_contiguous
        # A single row reads the weight only once, so a packed copy would only take memory.
        has_rows &= result.meta.shape[-1] < result.meta.numel
        fits = has_rows and weight.meta.ndim == 2 and all(b.meta.shape == filters for b in bias)
    return fits and weight.buffer in invariant and x.buffer not in invariant


def fuse_layers(graph: Graph) -> Graph:
    uses, invariant = Uses(graph), invariant_buffers(graph)
    changes: dict[int, list[Node]] = {}
    packed: dict[Value, Value] = {}  # A weight that is used again is packed only once.
    for at, node in enumerate(graph.nodes):
        if not can_pack(node, invariant):
            continue
        layer = _Layer.of(node, at)
        for absorb in (layer.absorb_bias, layer.absorb_residual, layer.absorb_activation):
            then = uses.only_reader(layer.result)
            is_free = then and then not in changes
            if then and is_free and uses.are_unchanged(layer.operands, layer.members[-1], then):
                absorb(graph.nodes[then], then)
        if layer.node(_panels_for(layer.weight, node)).has_kernel:
            changes |= {each: [] for each in layer.members}
            if layer.weight not in packed or uses.writers[layer.weight.buffer][1:]:
                packed[layer.weight] = _panels_for(layer.weight, node)
                changes[at] += _packing(layer.weight, packed[layer.weight], node)
            changes[layer.members[-1]].append(layer.node(packed[layer.weight]))
    return graph.replacing(changes)


@dataclass
class _Layer:
    """A fused layer under construction. It will stand where the last absorbed node stood."""

    first: Node
    members: list[int]
    result: Value
    weight: Value  # It has the dims of a convolution's weight.
    window: Window
    as_image: Callable[[Value], Value]
    bias: Value | None
    residual: Value | None = None
    activations: list[Node] = field(default_factory=list)

    @staticmethod
    def of(node: Node, at: int) -> _Layer:
        result, _, weight, bias = (*node.values, None)[:4]
        assert result and weight
        if node.primitive is _convolution:
            return _Layer(
                node, [at], result, weight, node.call.attributes["window"], lambda x: x, bias
            )
        step = 1 if node.primitive is _linear else -1
        shape, strides = weight.meta.shape[::step], weight.meta.strides[::step]
        weight = weight.restrided((*shape, 1, 1), (*strides, 1, 1))
        return _Layer(node, [at], result, weight, _ONE_PIXEL, _rows_as_pixels, bias)

    @property
    def operands(self) -> list[Value]:
        return [*self.first.operands[:2], *filter(None, (self.bias, self.residual))]

    def absorb_bias(self, node: Node, at: int) -> None:
        """Takes in the addition that follows a plain matrix product, as in `addmm`."""
        row = dense(self.weight.meta.shape[:1], dtypes.float32)
        others = [x for x in node.operands if x != self.result and x.meta == row]
        is_wanted = self.bias is None and self.first.primitive is not _convolution
        if node.primitive is _add and is_wanted and others and self._absorbs(node, at, others):
            self.bias = others[0]

    def absorb_residual(self, node: Node, at: int) -> None:
        others = [x for x in node.operands if x != self.result]
        is_alike = len(others) == 1 and others[0].meta == self.result.meta
        if node.primitive is _add and is_alike and self._absorbs(node, at, others):
            self.residual = others[0]

    def absorb_activation(self, node: Node, at: int) -> None:
        is_function = (
            can_link(node) and node.primitive is not copy and as_links([node])[0] == [self.result]
        )
        trial = replace(self, activations=[node])
        if is_function and trial.node(_panels_for(self.weight, self.first)).has_kernel:
            self.activations += [node] if self._absorbs(node, at, []) else []

    def _absorbs(self, node: Node, at: int, more: list[Value]) -> bool:
        new, old = node.results[0], self.result.meta
        is_image = self.first.primitive is _convolution  # Its kernel takes any strides.
        fits = new.meta == old or (
            is_image and (new.meta.shape, new.meta.dtype) == (old.shape, old.dtype)
        )
        if not fits or any(x.buffer is new.buffer for x in (*self.operands, *more)):
            return False
        self.members.append(at)
        self.result = new
        return True

    def node(self, panels: Value) -> Node:
        _, numbers, links = as_links(self.activations)
        return self.first.derive(
            _layer,
            [self.as_image(self.result)],
            self.as_image(self.first.operands[0]),
            panels,
            self.bias,
            self.residual and self.as_image(self.residual),
            window=self.window,
            filters=self.weight.meta.shape[0],
            numbers=numbers,
            activation=links[0] if links else None,
        )


def _rows_as_pixels(rows: Value) -> Value:
    size, width = rows.meta.numel, rows.meta.shape[-1]
    return rows.restrided((1, width, 1, size // width), (size, 1, size, width))


def _panels_for(weight: Value, node: Node) -> Value:
    filters, channels, *taps = weight.meta.shape
    width = node.backend.panel_width
    return Value.new(dense((-(-filters // width), *taps, channels, width), dtypes.float32))


def _packing(weight: Value, panels: Value, node: Node) -> list[Node]:
    """Returns the nodes that copy a weight into panels. The last panel is padded with zeros."""
    *_, width = shape = panels.meta.shape
    whole, rest = divmod(weight.meta.shape[0], width)
    by_filter, by_channel, *by_tap = weight.meta.strides
    strides = width * by_filter, *by_tap, by_channel, by_filter

    def part(first: int, count: int, filters: int) -> tuple[Value, Value]:
        own = count, *shape[1:-1], filters
        to = panels.restrided(own, panels.meta.strides, first * prod(shape[1:]))
        return to, weight.restrided(own, strides, first * strides[0])

    copies = [part(0, whole, width)] if whole else []
    if rest:
        copies += [(part(whole, 1, width)[0], Value.zeros((), panels.meta)), part(whole, 1, rest)]
    return [node.derive(copy, [to], source) for to, source in copies]
