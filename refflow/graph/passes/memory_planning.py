"""Memory planning places the temporaries in one arena, where those that never coexist overlap."""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from itertools import pairwise

from refflow.core.dispatch.backend import Backend
from refflow.core.tensor.devices import CPU, device
from refflow.graph.ir import Buffer, Graph, Node, Uses, Value
from refflow.ops.fusions import _chain

ALIGNMENT = 256


class _Arena:
    def __init__(self, on: device) -> None:
        self.buffer = Buffer(0, on)
        self.taken: list[tuple[int, int]] = []  # The span of each live buffer, in order.

    def take(self, nbytes: int) -> tuple[int, int]:
        """Reserves a span in the smallest gap that is large enough, or else at the end."""
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT
        spans = [(0, 0), *self.taken]
        gaps = [
            (start - end, end) for (_, end), (start, _) in pairwise(spans) if start - end >= size
        ]
        start = min(gaps)[1] if gaps else spans[-1][1]
        insort(self.taken, (start, start + size))
        self.buffer.nbytes = max(self.buffer.nbytes, start + size)
        return start, start + size


def plan_memory(graph: Graph) -> Graph:
    uses = Uses(graph)
    planned = _plannable(graph, uses)
    endings = defaultdict(list)
    for buffer in planned:
        endings[max(*uses.writers[buffer], *uses.readers[buffer], 0)].append(buffer)
    arenas: dict[tuple[Backend, device], _Arena] = {}
    places: dict[Buffer, tuple[_Arena, tuple[int, int]]] = {}

    def moved(value: Value) -> Value:
        if value.buffer not in places:
            return value
        arena, (start, _) = places[value.buffer]
        return Value(arena.buffer, start + value.offset, value.meta)

    nodes = []
    for at, node in enumerate(graph.nodes):
        ending = endings[at]
        for value in node.values:
            if (buffer := value.buffer) not in planned or buffer in places:
                continue
            if (old := _overwritable(node, value, ending)) and old in places:
                places[buffer] = places[old]
                ending.remove(old)
            else:
                arena = arenas.setdefault((node.backend, buffer.device), _Arena(buffer.device))
                places[buffer] = arena, arena.take(buffer.nbytes)
        nodes.append(node.with_values([*map(moved, node.values)]))
        for arena, span in map(places.__getitem__, ending):
            arena.taken.remove(span)
    return graph.with_nodes(nodes)


def _plannable(graph: Graph, uses: Uses) -> set[Buffer]:
    """Returns the buffers for the arenas. On a GPU, those that the host uses are left out."""
    planned = {x for x in uses.values if uses.is_temporary(x) and x.nbytes}
    if any(node.backend.name == "cuda" for node in graph.nodes):
        for node in graph.nodes:
            devices = {value.meta.device for value in node.values}
            if node.backend.name != "cuda" or not node.is_pure or not node.has_kernel:
                planned -= {value.buffer for value in node.values}
            elif len(devices) > 1:
                planned -= {value.buffer for value in node.values if value.meta.device is CPU}
    return planned


def _overwritable(node: Node, result: Value, ending: list[Buffer]) -> Buffer | None:
    """Finds an operand that an elementwise node reads for the last time, and can overwrite."""
    if not (node.primitive.elementwise or node.primitive is _chain) or result != node.results[0]:
        return None
    for x in node.operands:
        is_only_view = all(each == x for each in node.operands if each.buffer is x.buffer)
        is_alike = x.meta == result.meta and x.is_whole and result.is_whole
        if x.buffer in ending and is_alike and is_only_view:
            return x.buffer
    return None
