"""A segment is the list of calls that a queue holds between two flushes.

It is kept in a form that is cheap to build and to compare. Each storage that the calls use has a
numbered slot, and each tensor is a slot and an offset.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from refflow.core.tensor.base import wrap
from refflow.core.tensor.storage import storage_of
from refflow.graph.ir import Buffer, Graph, Node, Value

if TYPE_CHECKING:
    from refflow.core.dispatch.backend import Backend
    from refflow.core.dispatch.call import Call
    from refflow.core.tensor import Tensor

# The kinds of slot. A weight is an input that has not changed since an earlier call. An output is
# a result that Python still refers to when the segment ends. The kind of a constant is its bytes.
INPUT, WEIGHT, TEMPORARY, OUTPUT = range(4)


class Segment:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.backends: list[Backend] = []
        self.attribute_keys: list[Any] = []
        self.places: list[int] = []  # A slot and an offset for each call's results and operands.
        self.kinds: list[Any] = []  # The kind of each slot.
        self.fingerprint = 0  # A hash of all of the above.

    def equals(self, other: Segment) -> bool:
        if (
            self.places != other.places
            or self.kinds != other.kinds
            or self.backends != other.backends
            or self.attribute_keys != other.attribute_keys
        ):
            return False
        for at in range(len(self.calls)):
            a, b = self.calls[at], other.calls[at]
            if not (
                a.primitive is b.primitive and a.results == b.results and a.operands == b.operands
            ):
                return False
        return True

    def run(self, frame: list[Any]) -> None:
        """Runs the calls one by one, at about the cost of running them eagerly.

        The frame has a tensor for each input and constant, and None in the other slots. Those are
        filled as their results are computed, and a temporary is freed after its last use.
        """
        places, last_uses = self.places, [0] * len(frame)
        for position in range(0, len(places), 2):
            last_uses[places[position]] = position
        position = 0
        for at in range(len(self.calls)):
            call, backend, start = self.calls[at], self.backends[at], position
            tensors: list[Tensor] = []
            for meta in call.metas:
                slot, offset = places[position], places[position + 1]
                if frame[slot] is None:
                    frame[slot] = backend.allocate(meta)
                origin = frame[slot]
                is_result = position > start and places[start : start + 2] == [slot, offset]
                if is_result and meta.equals(call.results[0]):
                    tensors.append(tensors[0])  # This tells a kernel that it works in place.
                else:
                    tensors.append(wrap(origin._storage, origin._offset + offset, meta))
                if last_uses[slot] == position and self.kinds[slot] == TEMPORARY:
                    frame[slot] = None
                position += 2
            _run_call(call, backend, tensors)

    def to_graph(self) -> tuple[Graph, list[int]]:
        """Returns the graph, and for each input the distance from its first use to its start."""
        places = iter(zip(self.places[::2], self.places[1::2], strict=True))
        rows = [[(*next(places), meta) for meta in call.metas] for call in self.calls]
        starts, ends, devices = [0] * len(self.kinds), [0] * len(self.kinds), dict[int, Any]()
        for row in rows:
            for slot, offset, meta in row:
                devices.setdefault(slot, meta.device)
                if meta.numel:
                    starts[slot] = min(starts[slot], offset)
                    ends[slot] = max(ends[slot], offset + meta.nbytes)
        buffers = [
            Buffer(ends[slot] - starts[slot], devices[slot], _constant(kind))
            for slot, kind in enumerate(self.kinds)
        ]
        nodes = []
        for call, backend, row in zip(self.calls, self.backends, rows, strict=True):
            values = [Value(buffers[slot], at - starts[slot], meta) for slot, at, meta in row]
            count = len(call.results)
            nodes.append(Node(call, backend, tuple(values[:count]), tuple(values[count:])))
        graph = Graph(
            nodes,
            [buffers[slot] for slot in self.slots_of(INPUT, WEIGHT)],
            [buffers[slot] for slot in self.slots_of(OUTPUT)],
            {buffers[slot] for slot in self.slots_of(WEIGHT)},
        )
        return graph, [starts[slot] for slot in self.slots_of(INPUT, WEIGHT)]

    def slots_of(self, *kinds: int) -> list[int]:
        return [slot for slot, kind in enumerate(self.kinds) if kind in kinds]


def _constant(kind: Any) -> Any:
    return storage_of(kind) if type(kind) is bytes else None


def _run_call(call: Call, backend: Backend, tensors: list[Tensor]) -> None:
    count, primitive = len(call.results), call.primitive
    operands, attributes = tuple(call.group(tensors[count:])), dict(call.attributes)
    if not primitive.run_kernel(backend, tensors[:count], operands, attributes, False):
        backend.fallback(call)(*tensors)
    for at in range(count):
        tensors[at]._storage.writes += 1
    if primitive.mutates:
        for at in call.mutated:
            tensors[count + at]._storage.writes += 1
