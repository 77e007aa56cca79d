"""Who writes and who reads each buffer: what a pass must know before it moves anything."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from refflow.graph.nodes import Buffer, Graph, Value


class Uses:
    """Nodes are known by their positions in the graph."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.writers: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.readers: defaultdict[Buffer, set[int]] = defaultdict(set)
        self.values: defaultdict[Buffer, set[Value]] = defaultdict(set)
        prepared = [value.buffer for node in graph.prelude for value in node.writes]
        self._lasting = {*graph.inputs, *graph.outputs, *prepared}
        for at, node in enumerate(graph.nodes):
            for value in node.writes:
                self.writers[value.buffer].append(at)
            for value in node.operands:
                self.readers[value.buffer].add(at)
            for value in node.values:
                self.values[value.buffer].add(value)

    def is_temporary(self, buffer: Buffer) -> bool:
        """Whether nobody sees it but the nodes of one replay."""
        return buffer.constant is None and buffer not in self._lasting

    def is_private(self, value: Value) -> bool:
        """Whether it is a temporary that one node fills, and that nobody sees in another shape."""
        buffer = value.buffer
        is_alone = len(self.writers[buffer]) == 1 and self.values[buffer] == {value}
        return is_alone and value.is_whole and self.is_temporary(buffer)

    def only_reader(self, value: Value) -> int | None:
        """The node to which a private value goes, if there is just one."""
        readers = self.readers[value.buffer]
        return min(readers) if len(readers) == 1 and self.is_private(value) else None

    def stay_the_same(self, values: Iterable[Value], start: int, end: int) -> bool:
        """Whether the node at `end` would read them as the one at `start` does."""
        writers = (self.writers[value.buffer] for value in values)
        return all(bisect_right(each, start) == bisect_right(each, end - 1) for each in writers)
