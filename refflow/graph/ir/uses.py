"""Which nodes write and read each buffer. A pass must know this before it moves a node."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from refflow.graph.ir.nodes import Buffer, Graph, Value


class Uses:
    """An index of a graph, in which nodes are identified by their positions."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.writers: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.readers: defaultdict[Buffer, set[int]] = defaultdict(set)
        self.values: defaultdict[Buffer, set[Value]] = defaultdict(set)
        precomputed = [value.buffer for node in graph.prelude for value in node.writes]
        self._persistent = {*graph.inputs, *graph.outputs, *precomputed}
        for at, node in enumerate(graph.nodes):
            for value in node.writes:
                self.writers[value.buffer].append(at)
            for value in node.operands:
                self.readers[value.buffer].add(at)
            for value in node.values:
                self.values[value.buffer].add(value)

    def is_temporary(self, buffer: Buffer) -> bool:
        """Whether the buffer is seen only by the nodes of one run."""
        return buffer.constant is None and buffer not in self._persistent

    def is_assigned_once(self, result: Value) -> bool:
        """Whether a node's result fills a temporary to which no other node writes."""
        buffer = result.buffer
        return len(self.writers[buffer]) == 1 and result.is_whole and self.is_temporary(buffer)

    def is_private(self, value: Value) -> bool:
        """Whether the value is assigned once, and its buffer has no other views."""
        return self.is_assigned_once(value) and self.values[value.buffer] == {value}

    def only_reader(self, value: Value) -> int | None:
        """Returns the node that reads a private value, if there is exactly one."""
        readers = self.readers[value.buffer]
        return min(readers) if len(readers) == 1 and self.is_private(value) else None

    def are_unchanged(self, values: Iterable[Value], start: int, end: int) -> bool:
        """Whether no node strictly between two positions writes to the values' buffers."""
        writers = (self.writers[value.buffer] for value in values)
        return all(bisect_right(each, start) == bisect_right(each, end - 1) for each in writers)
