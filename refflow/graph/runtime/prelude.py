"""Runs a graph's prelude, and shares its results among all graphs that need the same ones.

The prelude is cut into independent parts, usually one for each weight. A part's results are cached
under what it computes and the storages that it reads, so the graph for a new batch size finds the
weights that another graph has packed.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache

from refflow.core.dispatch.queues import EXPOSED
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Storage
from refflow.core.tensor.tensor import wrap
from refflow.graph.ir import Buffer, Graph, Node, Value
from refflow.graph.passes import optimize
from refflow.graph.passes.memory_planning import plan_memory
from refflow.graph.runtime.cache import cache
from refflow.graph.runtime.program import Program

_ENTRY_BYTES = 1024  # What a cache entry costs besides its tensors.


def build_program(graph: Graph) -> Program:
    """Optimises a graph and makes it ready to run."""
    optimized = optimize(graph)
    if _precomputed_bytes(optimized) > cache.capacity // 2:  # It would be evicted as it runs.
        optimized = optimize(Graph(graph.nodes, graph.inputs, graph.outputs))
    needed = {value.buffer for node in optimized.nodes for value in node.operands}
    parts = _independent_parts(optimized.prelude)
    return Program(optimized, [Precomputed(nodes, optimized.inputs, needed) for nodes in parts])


def has_counted_writes(storage: Storage) -> bool:
    """Whether only refflow can reach the storage, so that `writes` tells of every change."""
    is_lent = storage.loans or (storage.remote is not None and storage.remote.is_lent)
    return not is_lent and storage.mark is not EXPOSED


class Precomputed:
    """One independent part of a prelude."""

    def __init__(self, nodes: list[Node], inputs: list[Buffer], needed: set[Buffer]) -> None:
        used = dict.fromkeys(value.buffer for node in nodes for value in node.values)
        written = {value.buffer for node in nodes for value in node.writes}
        known = set(inputs)
        read = [buffer for buffer in used if buffer in known]
        self.outputs = [buffer for buffer in used if buffer in written and buffer in needed]
        self._positions = [inputs.index(buffer) for buffer in read]
        self._graph = Graph(nodes, read, self.outputs)
        self._recipe = _token(_content(self._graph))
        self._program: Program | None = None
        self._constants: list[Tensor] = []  # Results that are too small to be worth a lookup.

    def results(self, inputs: list[Tensor]) -> list[Tensor]:
        """Returns a tensor for each of `outputs`, from the cache if it has a valid one."""
        if self._constants:
            return self._constants
        read = [inputs[at] for at in self._positions]
        key = self._recipe, *[(x._storage.serial, x._offset) for x in read]
        writes = [x._storage.writes if has_counted_writes(x._storage) else -1 for x in read]
        entry = cache.get(key)
        if entry is not None and entry[0] == writes:
            return entry[1]  # type: ignore[no-any-return]
        del entry
        cache.discard(key)  # The old results are freed before the new ones are allocated.
        self._program = self._program or Program(plan_memory(self._graph))
        pairs = zip(self._program.run(read), self.outputs, strict=True)
        results = [wrap(storage, 0, buffer.as_bytes.meta) for storage, buffer in pairs]
        nbytes = sum(buffer.nbytes for buffer in self.outputs)
        if not read and nbytes <= _ENTRY_BYTES:
            self._constants = results
        elif -1 not in writes:
            watchers = [weakref.ref(x._storage, lambda _: cache.discard(key)) for x in read]
            cache.put(key, (writes, results, watchers), _ENTRY_BYTES + nbytes)
        return results


def _precomputed_bytes(graph: Graph) -> int:
    written = {value.buffer for node in graph.prelude for value in node.writes}
    read = {value.buffer for node in graph.nodes for value in node.operands}
    return sum(buffer.nbytes for buffer in written & read)


def _independent_parts(nodes: list[Node]) -> list[list[Node]]:
    """Groups the nodes that are connected by a buffer which one of them writes."""
    parents = {value.buffer: value.buffer for node in nodes for value in node.writes}

    def root(buffer: Buffer) -> Buffer:
        while parents[buffer] is not buffer:
            buffer = parents[buffer]
        return buffer

    for node in nodes:
        for value in node.values:
            if value.buffer in parents:
                parents[root(value.buffer)] = root(node.results[0].buffer)
    parts = defaultdict(list)
    for node in nodes:
        parts[root(node.results[0].buffer)].append(node)
    return list(parts.values())


def _content(graph: Graph) -> Hashable:
    """Returns a key that is equal for two graphs exactly if they do the same computation."""
    numbers = {buffer: at for at, buffer in enumerate(graph.inputs)}

    def name(value: Value) -> Hashable:
        if (constant := value.buffer.constant) is not None:
            return constant.host_bytes().tobytes(), value.offset
        return numbers.setdefault(value.buffer, len(numbers)), value.offset

    nodes = [(node.backend, node.call.key(), *map(name, node.values)) for node in graph.nodes]
    return len(graph.inputs), tuple(nodes), tuple(numbers[buffer] for buffer in graph.outputs)


@lru_cache(1 << 12)
def _token(content: Hashable) -> object:
    """Returns an object that stands for the content, and that is much quicker to hash."""
    return object()
