"""The tracer of `nn.Graph`. It runs each kernel at once, and writes it down as a node."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from refflow.core.dispatch.backend import Backend, backend_of
from refflow.core.dispatch.call import Call, describe, flatten
from refflow.core.dispatch.primitive import Primitive, copy
from refflow.core.dispatch.queues import DECOMPOSE, RUN_NOW, TAKEN, Queue, bypassed
from refflow.core.state import thread
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.storage import Storage, next_serial, storage_of
from refflow.core.tensor.tensor import wrap
from refflow.graph.errors import user_line
from refflow.graph.ir import Buffer, Node, Value


class Recorder(Queue):
    """Declare the inputs, run the code while this queue is open, and read `nodes`.

    Any other storage that existed before the trace becomes an input too, so that writes to it are
    seen. One that the code made outside any kernel, such as `tensor([1, 2])`, is a constant.
    """

    forbids_breaks = True

    def __init__(self, declared: Iterable[Tensor]) -> None:
        self.nodes: list[Node] = []
        self.obstacle = ""  # Why the trace cannot be replayed, if it cannot.
        self.sources = list(declared)  # The tensors that were declared, and then those found.
        self.inputs: dict[Buffer, int] = {}  # Each with the source at whose offset it starts.
        self._first_serial = next_serial()
        # Storages are known by their serials, so that the trace keeps none of them alive.
        self._buffers: dict[int, tuple[Buffer, int]] = {}  # Each with the offset where it starts.
        self._varying: set[Buffer] = set()  # These may hold other values in the next call.
        for position, tensor in sorted(enumerate(self.sources), key=lambda pair: pair[1]._offset):
            buffer, start = self._buffers.get(tensor._storage.serial) or self._new_input(position)
            buffer.nbytes = max(buffer.nbytes, tensor._offset - start + tensor._desc.nbytes)

    def _new_input(self, position: int) -> tuple[Buffer, int]:
        tensor = self.sources[position]
        buffer = Buffer(tensor._desc.nbytes, tensor.device)
        self.inputs[buffer] = position
        self._varying.add(buffer)
        self._buffers[tensor._storage.serial] = buffer, tensor._offset
        return buffer, tensor._offset

    def buffer_of(self, storage: Storage) -> Buffer | None:
        return self._buffers.get(storage.serial, (None, 0))[0]

    def value_of(self, tensor: Tensor) -> Value:
        storage, meta = tensor._storage, tensor._desc
        if storage.serial in self._buffers:
            buffer, start = self._buffers[storage.serial]
        elif storage.serial < self._first_serial:
            whole = dense([storage.nbytes], dtypes.uint8, meta.device)
            self.sources.append(wrap(storage, 0, whole, tensor._counter))
            buffer, start = self._new_input(len(self.sources) - 1)
        else:
            with bypassed():
                content = storage_of(storage.host_bytes())
            buffer, start = Buffer(storage.nbytes, meta.device, content), 0
            if not storage.loans:  # NumPy may change it between two uses.
                self._buffers[storage.serial] = buffer, start
        offset = tensor._offset - start
        if meta.numel and not 0 <= offset <= buffer.nbytes - meta.nbytes:
            self.note_side_effect("uses memory around one of its inputs or parameters")
        return Value(buffer, offset, meta)

    def writable_value_of(self, tensor: Tensor) -> Value:
        """Does what `value_of` does, but first makes each run copy a constant."""
        value, storage = self.value_of(tensor), tensor._storage
        if value.buffer.constant is None:
            return value
        if storage.loans:
            self.note_side_effect("writes to a NumPy array, or returns one as a tensor")
        buffer = Buffer(storage.nbytes, tensor.device)
        self._buffers[storage.serial] = buffer, 0
        if storage.nbytes:
            source, target = value.buffer.as_bytes, buffer.as_bytes
            call = Call(copy, (target.meta,), (source.meta,), {})
            self.nodes.append(Node(call, backend_of(call.metas), (target,), (source,)))
        return value._replace(buffer=buffer)

    def add(
        self,
        primitive: Primitive,
        backend: Backend,
        outputs: list[Any],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        written: list[Tensor],
    ) -> int:
        call = describe(primitive, outputs, operands, attributes)
        if backend.name == "meta" or thread.primitive_modes:
            self.note_side_effect("uses the meta device, the profiler or another such mode")
        if self.obstacle or call.is_empty:
            return RUN_NOW
        if primitive.is_decomposition and backend.find(call) is None:
            return DECOMPOSE
        for tensor in written:
            self.writable_value_of(tensor)
        inputs = tuple(map(self.value_of, flatten(operands)))
        with bypassed():
            try:
                primitive.run_kernel(backend, outputs, operands, attributes, True)
            except Exception:
                self.note_side_effect("handles an error that depends on a tensor's values")
                raise
        for output in outputs:
            if output._storage.serial not in self._buffers:
                self._buffers[output._storage.serial] = Value.new(output._desc).buffer, 0
        if not primitive.only_allocates:
            node = Node(call, backend, tuple(map(self.value_of, outputs)), inputs, user_line())
            self.nodes.append(node)
            if not node.is_pure or any(value.buffer in self._varying for value in inputs):
                self._varying.update(value.buffer for value in node.writes)
        else:  # Python may fill it, which must not go unnoticed.
            self._varying.update(self.value_of(output).buffer for output in outputs)
        return TAKEN

    def before_kernel(self, read: list[Tensor], written: list[Tensor]) -> None:
        if thread.queue is not self and any(self._is_computed(x._storage) for x in read + written):
            self.note_side_effect("computes in another thread")

    def before_host_access(self, storage: Storage) -> None:
        buffer = self.buffer_of(storage)
        is_variable = storage.serial < self._first_serial or (
            buffer is not None and (buffer in self._varying or storage.loans > 0)
        )
        if is_variable and (thread.queue is self or self._is_computed(storage)):
            self.note_side_effect("reads a tensor's values in Python")

    def _is_computed(self, storage: Storage) -> bool:
        return storage.serial >= self._first_serial and storage.serial in self._buffers

    def note_side_effect(self, description: str) -> None:
        line = user_line()
        self.obstacle = self.obstacle or (f"{description} at {line}" if line else description)
