"""A program is a graph that is ready to run: its buffers have slots, and its nodes form stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from refflow.core.dispatch.backend import Backend, current_backend, load
from refflow.core.tensor.base import wrap
from refflow.core.tensor.devices import CPU
from refflow.graph.ir import Buffer, Graph
from refflow.graph.runtime import python_stages

if TYPE_CHECKING:
    from refflow.core.tensor import Tensor
    from refflow.graph.runtime.prelude import Precomputed


class Program:
    """`precomputed` supplies the buffers that the graph's prelude would fill."""

    def __init__(self, graph: Graph, precomputed: Sequence[Precomputed] = ()) -> None:
        self.graph, self.precomputed = graph, list(precomputed)
        given = dict.fromkeys([*graph.inputs, *[x for each in precomputed for x in each.outputs]])
        used = [*[x.buffer for node in graph.nodes for x in node.values], *graph.outputs]
        own = [x for x in dict.fromkeys(used) if x not in given]
        constants = [x for x in own if x.constant is not None]
        allocated = [x for x in own if x.constant is None]
        slots = {buffer: at for at, buffer in enumerate([*given, *constants, *allocated])}
        writers = {x.buffer: node.backend for node in reversed(graph.nodes) for x in node.writes}

        self.constants = [wrap(x.constant, 0, x.as_bytes.meta) for x in constants if x.constant]
        self.allocations = [
            (writers.get(x) or _default_backend(x), x.as_bytes.meta) for x in allocated
        ]
        self.outputs = [slots[buffer] for buffer in graph.outputs]
        self.written_inputs = [at for at, buffer in enumerate(graph.inputs) if buffer in writers]
        self.stages = _stages(graph, slots)

    def run(self, inputs: list[Tensor]) -> list[Any]:
        """Takes a tensor that starts where each input does. Returns the outputs' storages."""
        frame = list(inputs)
        for each in self.precomputed:
            frame += each.results(inputs)
        frame += self.constants
        for backend, meta in self.allocations:
            frame.append(backend.allocate(meta))
        try:
            for stage in self.stages:
                stage(frame)
        finally:
            for slot in self.written_inputs:
                tensor = inputs[slot]
                tensor._storage.writes += 1
        storages = []
        for slot in self.outputs:
            tensor = frame[slot]
            storages.append(tensor._storage)
        return storages


def _default_backend(buffer: Buffer) -> Backend:
    return current_backend() if buffer.device is CPU else load("cuda")


def _stages(graph: Graph, slots: dict[Buffer, int]) -> list[python_stages.Stage]:
    """Groups the nodes into stages. It imports only the backends that the graph uses."""
    backends = {node.backend.name for node in graph.nodes}
    if "cuda" in backends:
        from refflow.graph.runtime import cuda_stages

        return cuda_stages.stages_of(graph.nodes, slots)
    if backends == {"fast"}:
        from refflow.graph.runtime import c_stages

        return c_stages.stages_of(graph.nodes, slots)
    return [python_stages.stage_of(node, slots) for node in graph.nodes]
