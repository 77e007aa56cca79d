"""Writes down the kernels that some code launches, while it runs as usual."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from refflow.core.dispatch.backend import backend_of
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import copy
from refflow.core.dispatch.primitive_modes import KernelMode, Launch
from refflow.core.dispatch.queues import CONSTANT, RUN_NOW, Queue, bypassed, opened
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Storage, storage_of
from refflow.graph.errors import user_line as user_line
from refflow.graph.ir import Buffer, Node, Value

READS_VALUES = "reads a tensor's values in Python"


class Recorder(KernelMode, Queue):
    """Declare the inputs with `add_input`, run the code inside `recording()`, and read `nodes`.

    Any other tensor that the code did not compute is taken for a constant, and is in `strays`.
    """

    forbids_breaks = True

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[Storage, tuple[Buffer, int]] = {}  # each with the offset that it is from
        self.strays: dict[Storage, Tensor] = {}
        self.refusal: tuple[str, str] | None = None  # why it cannot be replayed, and at which line
        self.uses_grads = self.uses_offsets = self.uses_lineage = self.ran_backward = False
        self.is_settled = True  # else the call was no model for the next one
        self.looks: dict[Storage, str] = {}  # the other storages that Python read, and where
        self.live: set[Storage] = set()  # those that a callback reads, anew in each replay
        self.runs_kernels = True
        self.is_outermost = False
        self.closed_by = ""  # a call after which no kernel may run
        self._constants: dict[Storage, Buffer] = {}
        self._lent: dict[tuple[Storage, int], Buffer] = {}
        self._variables: set[Buffer] = set()  # those that may differ in the next call
        self._token = object()  # a mark must not keep the whole recorder alive

    def add_input(self, tensor: Tensor) -> Value:
        if tensor._storage not in self.inputs:
            buffer = Buffer(tensor._meta.nbytes, tensor.device)
            self.inputs[tensor._storage] = buffer, tensor._offset
            self._variables.add(buffer)
        return self.value(tensor)

    def vary(self, tensor: Tensor) -> Value:
        """Says that a tensor which the code made will be given to each replay."""
        self._variables.add((value := self.value(tensor)).buffer)
        return value

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self, opened(self):
            yield

    def value(self, tensor: Tensor) -> Value:
        storage = tensor._storage
        if storage in self.inputs:
            buffer, start = self.inputs[storage]
            return Value(buffer, tensor._offset - start, tensor._meta)
        buffer = self._known(storage) or self._constant(tensor)
        buffer.device = tensor.device
        return Value(buffer, tensor._offset, tensor._meta)

    def written(self, tensor: Tensor) -> Value:
        """As `value`, but a constant gives way to a copy that each replay makes afresh."""
        value, storage = self.value(tensor), tensor._storage
        if value.buffer.constant is None:
            return value
        if storage.loans:
            self.refuse("writes to a NumPy array, or hands one out as a tensor")
        own = self._constants[storage] = Buffer(storage.nbytes, tensor.device)
        source, target = value.buffer.as_bytes, own.as_bytes
        call = Call(copy, (target.meta,), (source.meta,), {})
        self.nodes.append(Node(call, backend_of(call.metas), (target,), (source,)))
        return value._replace(buffer=own)

    def _known(self, storage: Storage) -> Buffer | None:
        mark = storage.mark
        if type(mark) is tuple and mark[0] is self._token:
            return mark[1]  # type: ignore[no-any-return]
        return self.inputs[storage][0] if storage in self.inputs else self._constants.get(storage)

    def _constant(self, tensor: Tensor) -> Buffer:
        storage = kept = tensor._storage
        if tensor.is_meta:
            self.refuse("uses the meta device")
        elif not _is_constant(storage):
            self.strays[storage] = tensor if tensor._base is None else tensor._base
            with bypassed():
                kept = storage_of(storage.host_bytes())
        buffer = Buffer(storage.nbytes, tensor.device, kept)
        if not storage.loans:
            self._constants[storage] = buffer
            return buffer
        # NumPy may change it between two uses, so each content is a constant of its own.
        return self._lent.setdefault((storage, hash(kept.host_bytes().tobytes())), buffer)

    def launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        if self.is_outermost and not self.refusal:
            self.add_launch(launch, tensors)
        self.is_outermost = False
        launch.run(tensors)

    def add_launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        call, count = launch.call, len(launch.call.results)
        if launch.backend.name == "meta":
            self.refuse("uses the meta device")
        if self.closed_by and self.runs_kernels:
            self.refuse(f"computes after {self.closed_by}, which must come last")
        changed = {*range(count), *(count + at for at in call.mutated)}
        for at in changed:
            self.written(tensors[at])
        values = tuple(map(self.value, tensors))
        self._append(Node(call, launch.backend, values[:count], values[count:], user_line()))

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        if not node.is_pure or any(each.buffer in self._variables for each in node.operands):
            self._variables.update(each.buffer for each in node.writes)

    # What the lower layers say: see `core/dispatch/capturing.py`.

    def add(self, primitive: Any, backend: Any, outputs: list[Any], *others: Any) -> int:
        for at, meta in enumerate(outputs):
            if type(meta) is TensorMeta:
                outputs[at] = backend.allocate(meta)
                outputs[at]._storage.mark = self._token, Buffer(meta.nbytes, CPU)
        self.is_outermost = True
        return RUN_NOW

    def before_host_access(self, storage: Storage) -> None:
        buffer = self._known(storage)
        if buffer in self._variables or (buffer and storage.loans):
            self.refuse(READS_VALUES)
        elif not buffer and storage not in self.live and not _is_constant(storage):
            self.looks[storage] = user_line()

    def note_side_effect(self, description: str) -> None:
        self.refuse(description)

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or (reason, user_line())


def _is_constant(storage: Storage) -> bool:
    return storage.mark is CONSTANT
