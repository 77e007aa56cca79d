"""Runs many kernels in a single call to C, through `run_program` in message.c."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from refflow._fast.runtime.fast_backend import Fast, stand_in
from refflow._fast.runtime.message import CKernel, Message
from refflow._fast.runtime.native import ffi, lib
from refflow.core.dispatch.call import Call
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta


class Place(NamedTuple):
    slot: int  # An index into the list of tensors that is passed to `Listing.run`.
    offset: int
    meta: TensorMeta


def runs_in_c(backend: Any, call: Call) -> bool:
    """Returns whether a call needs no Python, so that it can be part of a program."""
    return type(backend.kernels.get(call.primitive)) is CKernel and backend.find(call) is not None


class Listing:
    """A sequence of calls, encoded for C with the places of their results and operands."""

    def __init__(self, backend: Fast, calls: Sequence[tuple[Call, Sequence[Place]]]) -> None:
        self._slots = sorted({place.slot for _, places in calls for place in places})
        bases = {slot: base for base, slot in enumerate(self._slots, 1)}
        self._buffers = []
        for call, places in calls:
            tensors = [stand_in(bases[slot], offset, meta) for slot, offset, meta in places]
            results, operands = tensors[: len(call.results)], tensors[len(call.results) :]
            message, kernel = Message(), backend.kernels[call.primitive]
            grouped, attributes = tuple(call.group(operands)), dict(call.attributes)
            kernel.encode(message, call.primitive, results, grouped, attributes, False)
            self._buffers.append(message.buffer[: message.length])
        self._messages = ffi.new("uintptr_t[]", [each.buffer_info()[0] for each in self._buffers])

    def run(self, tensors: list[Tensor], first: int) -> int:
        """Runs the calls from index `first` on, and returns the index at which it stopped.

        That is the index of the first call that its kernel declined, or else the number of calls.
        """
        storages, bases = [], []
        for slot in self._slots:
            tensor = tensors[slot]
            storage = tensor._storage
            storages.append(storage)  # Another thread may replace a tensor's storage while C runs.
            bases.append((storage.address or storage.to_host()) + tensor._offset)
        stopped: int = lib.run_program(self._messages, first, len(self._buffers), bases)
        return stopped
