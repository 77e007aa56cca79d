"""A graph that is ready to run: its buffers have slots, and its nodes are cut into stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import dropwhile
from operator import attrgetter

from refflow.core.dispatch.backend import current_backend, load
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.storage import Storage, host_storage
from refflow.core.tensor.tensor import wrap
from refflow.graph.nodes import Buffer, Graph, Node
from refflow.graph.passes.planning import plan_buffers
from refflow.graph.recorder import python
from refflow.graph.replay import plain

_stamp = attrgetter("_storage", "_offset", "_storage.writes", "_storage.loans")


class Program:
    """Takes a tensor for each input of its graph, and returns a new storage for each output."""

    def __init__(self, graph: Graph) -> None:
        self.graph, nodes = graph, graph.nodes
        used = dict.fromkeys(value.buffer for node in nodes for value in node.values)
        self.prelude = _Prelude(graph, used) if graph.prelude else None
        given = [*graph.inputs, *(self.prelude.held if self.prelude else ())]
        known = set(given)
        own = [x for x in used | dict.fromkeys(graph.outputs) if x not in known]
        constants = [x for x in own if x.constant is not None]
        own = [x for x in own if x.constant is None]
        slots = {buffer: at for at, buffer in enumerate([*given, *constants, *own])}
        self.constants = [wrap(x.constant, 0, x.as_bytes.meta) for x in constants if x.constant]
        writers = {value.buffer: node for node in reversed(nodes) for value in node.writes}
        self.allocators = [_allocator(buffer, writers.get(buffer)) for buffer in own]
        self.outputs = [slots[buffer] for buffer in graph.outputs]
        self.stages = _stages(graph, slots)

    def __call__(self, inputs: list[Tensor]) -> list[Storage]:
        held = self.prelude.results(inputs) if self.prelude else ()
        frame = [*inputs, *held, *self.constants, *[allocate() for allocate in self.allocators]]
        for stage in self.stages:
            stage(frame)
        return [frame[at]._storage for at in self.outputs]

    def failed_harmlessly(self, error: Exception) -> bool:
        """Whether a call that raised this had not yet drawn a number or written to an input."""
        inputs, failed = set(self.graph.inputs), plain.failed_node(error)

        def is_harmless(node: Node) -> bool:
            return node.is_pure and not any(x.buffer in inputs for x in node.writes)

        return failed is not None and failed not in dropwhile(is_harmless, self.graph.nodes)


class _Prelude:
    """Its results are kept until a storage that it read is replaced or written to."""

    def __init__(self, graph: Graph, wanted: dict[Buffer, None]) -> None:
        read = {value.buffer for node in graph.prelude for value in node.operands}
        self.inputs = [at for at, buffer in enumerate(graph.inputs) if buffer in read]
        written = dict.fromkeys(value.buffer for node in graph.prelude for value in node.writes)
        self.held = [buffer for buffer in written if buffer in wanted]
        own = Graph(graph.prelude, [graph.inputs[at] for at in self.inputs], self.held)
        self.program = Program(plan_buffers(own))
        self.last: tuple[object, list[Tensor]] = None, []

    def results(self, inputs: list[Tensor]) -> list[Tensor]:
        read = [inputs[at] for at in self.inputs]
        stamps, (known, results) = list(map(_stamp, read)), self.last
        if stamps != known or any(map(_is_lent_on_gpu, read)):
            self.last = None, (results := [])  # so that the old and the new never both take room
            for storage, buffer in zip(self.program(read), self.held, strict=True):
                results.append(wrap(storage, 0, buffer.as_bytes.meta))
            self.last = None if any(x._storage.loans for x in read) else stamps, results
        return results


def _is_lent_on_gpu(x: Tensor) -> bool:
    return (remote := x._storage.remote) is not None and remote.is_lent


def _allocator(buffer: Buffer, writer: Node | None) -> Callable[[], Tensor]:
    meta = buffer.as_bytes.meta
    if writer and writer.primitive is python and writer.backend.name == "cuda":
        return lambda: wrap(host_storage(buffer.nbytes), 0, meta)
    if writer:
        return partial(writer.backend.allocate, meta)
    return partial((current_backend() if buffer.device is CPU else load("cuda")).allocate, meta)


def _stages(graph: Graph, slots: dict[Buffer, int]) -> Sequence[plain.Stage]:
    """A backend's module is loaded only if a graph uses it."""
    backends = {node.backend.name for node in graph.nodes}
    if "cuda" in backends:
        from refflow.graph.replay import cuda_graphs

        return cuda_graphs.stages_of(graph.nodes, slots)
    if backends == {"fast"}:
        from refflow.graph.replay import c_runs

        return c_runs.stages_of(graph.nodes, slots)
    return [plain.stage_of(node, slots) for node in graph.nodes]
