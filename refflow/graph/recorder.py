"""Writes down the kernels that some code launches, while it runs as usual."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from refflow.core.autograd.nodes import Edge
from refflow.core.dispatch.backend import backend_of
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.capturing import CONSTANT, Turn
from refflow.core.dispatch.primitive import Effect, Rounding, copy, primitive
from refflow.core.dispatch.primitive_modes import KernelMode, Launch
from refflow.core.state import thread
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.storage import Array, Storage, storage_of
from refflow.graph.nodes import Buffer, Node, Value

READS_VALUES = "reads a tensor's values in Python"


@dataclass(frozen=True)
class Callback:
    key: Hashable
    function: Callable[[], Any] = field(compare=False)
    name: str = ""

    def __repr__(self) -> str:
        return self.name


@primitive(Rounding.EXACT, effect=Effect.CALLBACK)
def python(*, callback: Callback) -> Array:
    """Numbers that Python works out anew in each replay, such as an optimizer's rate."""
    return np.asarray(callback.function())


class Abandoned(BaseException):
    """Ends a dry run at its refusal, before the code can act on values that were never computed."""


class Recorder(KernelMode):
    """Declare the inputs with `add_input`, run the code inside `recording()`, and read `nodes`.

    Any other tensor that the code did not compute is taken for a constant, and is in `strays`.
    """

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
        with self, listening(self):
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
            with listening(None):
                kept = storage_of(storage.host_bytes())
        buffer = Buffer(storage.nbytes, tensor.device, kept)
        if not storage.loans:
            self._constants[storage] = buffer
            return buffer
        # NumPy may change it between two uses, so each content is a constant of its own.
        return self._lent.setdefault((storage, hash(kept.host_bytes().tobytes())), buffer)

    def launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        if thread.capture is self and not self.refusal:
            self.add(launch, tensors)
        if self.runs_kernels:
            try:
                with listening(None):
                    launch.run(tensors)
            except Exception:  # if the code catches it, it goes a way that depends on values
                self.is_settled = False
                raise

    def add(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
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

    def allocated(self, storage: Storage) -> None:
        storage.mark = self._token, Buffer(storage.nbytes, CPU)

    def looked_at(self, storage: Storage) -> None:
        buffer = self._known(storage)
        if buffer in self._variables or (buffer and storage.loans):
            self.refuse(READS_VALUES)
        elif not buffer and storage not in self.live and not _is_constant(storage):
            self.looks[storage] = user_line()

    def enter_backward(self, roots: list[Edge]) -> None:
        self.ran_backward = self.uses_grads = True
        if not self.runs_kernels:
            self.refuse("starts a backward pass inside another")

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or (reason, user_line() if thread.capture else "")
        if not self.runs_kernels:
            raise Abandoned

    def recompute(
        self, numbers: Tensor, key: Hashable, compute: Callable[[], Any], holds: Callable[[], bool]
    ) -> None:
        self.refuse("steps an optimizer")

    def call_back(self, result: Value, callback: Callback) -> None:
        call = Call(python, (result.meta,), (), {"callback": callback})
        backend = backend_of(call.metas)
        self._append(Node(call, backend, (result,), (), user_line()))

    def call_again(self, method: Callable[..., Any], args: Any, kwargs: Any, turn: Turn) -> Any:
        self.refuse(f"calls {method.__qualname__}")
        return method(*args, **kwargs)


def _is_constant(storage: Storage) -> bool:
    return storage.mark is CONSTANT


@contextmanager
def listening(recorder: Recorder | None) -> Iterator[None]:
    outer, thread.capture = thread.capture, recorder
    try:
        yield
    finally:
        thread.capture = outer


@cache
def is_users(filename: str) -> bool:
    """Whether a source file is neither refflow's, NumPy's nor Python's own."""
    ours = (f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(np.__file__).parent))
    is_standard = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (is_standard or filename.startswith((*ours, "<frozen")))


def user_line() -> str:
    """The innermost line of the user's code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
