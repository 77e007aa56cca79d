"""Carries messages and batches between a loader and one of its workers.

Large storages live in segments of anonymous shared memory that both sides keep mapped, and a worker
collates directly into one. When the parent has dropped a batch, it says so with its next task and
the segment is reused. A running loader therefore neither copies batches nor faults in pages.
"""

from __future__ import annotations

import io
import itertools
import os
import pickle
import socket
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from refflow.core.interop.mappings import Mapping, anonymous_file
from refflow.core.tensor import Tensor, pickling
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Region, Storage, storage_over
from refflow.core.tensor.tensor import wrap
from refflow.utils.data.collation import allocate_on_host

SMALLEST_SHARED = 32 << 10  # Storages with fewer bytes go through the socket.
MOST_SEGMENTS = 256  # The limit per worker, since a process can have only so many mappings.
MOST_IDLE_SEGMENTS = 16


class Channel:
    """One end of a socket. Forked children close it, so that the peer notices its owner's death."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.setblocking(True)
        _channels.add(self)

    def send(self, message: Any, descriptor: int | None = None) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        framed = len(body).to_bytes(8, "little") + body
        sent = 0 if descriptor is None else socket.send_fds(self.socket, [framed], [descriptor])
        if sent < len(framed):
            self.socket.sendall(framed[sent:], getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> tuple[Any, list[int]]:
        """Returns a message and its file descriptors. It raises `EOFError` if the peer is gone."""
        start, descriptors, _, _ = socket.recv_fds(self.socket, 8, 1)
        length = int.from_bytes(start + self._read(8 - len(start)), "little")
        return pickle.loads(self._read(length)), descriptors

    def _read(self, count: int) -> bytearray:
        content = bytearray(count)
        rest = memoryview(content)
        while rest:
            if not (arrived := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[arrived:]
        return content


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_channels() -> None:
    for channel in _channels:
        channel.socket.close()


os.register_at_fork(after_in_child=_close_channels)


class _Lease(Region):
    """A storage's use of a segment. When it ends, the segment's number is added to `returned`."""

    def __init__(self, segment: Mapping, number: int, nbytes: int, returned: deque[int]) -> None:
        super().__init__(segment.address, nbytes)
        self.segment, self.number, self.returned = segment, number, returned
        self.is_sent = False

    def __del__(self) -> None:
        self.returned.append(self.number)


def _taken(numbers: deque[int]) -> list[int]:
    """Empties a queue that any thread may be adding to."""
    return [numbers.popleft() for _ in range(len(numbers))]


class Outbox:
    """The worker's end of the connection."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._segments: dict[int, Mapping] = {}
        self._users: dict[int, int] = {}  # How many of the two processes use each segment.
        self._idle: list[int] = []  # The segment that has been idle longest comes first.
        self._numbers = itertools.count()
        self.returned: deque[int] = deque()

    def allocate(self, meta: TensorMeta) -> Tensor:
        storage = self._shared_storage(meta.nbytes)
        return allocate_on_host(meta) if storage is None else wrap(storage, 0, meta)

    def pack(self, result: Any) -> tuple[str, Any]:
        """Returns the message that delivers a result."""
        buffer, sent = io.BytesIO(), list[Storage]()
        _Packer(buffer, lambda storage: self._reduce(storage, sent)).dump(result)
        content: Any = buffer.getvalue()
        # A large message would fill the socket, and stop the worker from working ahead.
        if (large := self._shared_storage(len(content))) is not None:
            large.host_bytes()[:] = np.frombuffer(content, np.uint8)
            content = self._reduce(large, sent)[1]
        for storage in sent:
            lease: Any = storage.owner
            lease.is_sent = True
            self._users[lease.number] += 1
        return "batch", content

    def _reduce(self, storage: Storage, sent: list[Storage]) -> tuple[Any, ...]:
        lease = storage.owner
        if not isinstance(lease, _Lease) or lease.returned is not self.returned or lease.is_sent:
            if (copied := self._shared_storage(storage.nbytes)) is None:
                return storage.__reduce__()
            copied.host_bytes()[:] = storage.host_bytes()
            return self._reduce(copied, sent)
        sent.append(storage)
        return _in_segment, (lease.number, storage.nbytes)

    def _shared_storage(self, nbytes: int) -> Storage | None:
        if nbytes < SMALLEST_SHARED:
            return None
        self._collect()
        fitting = [n for n in self._idle if nbytes <= self._segments[n].nbytes <= 4 * nbytes]
        if fitting:
            self._idle.remove(number := fitting[-1])
        elif len(self._segments) < MOST_SEGMENTS:
            # Spare pages cost nothing until they are touched.
            number = self._new_segment(nbytes + nbytes // 2)
        else:
            return None
        self._users[number] = 1
        return storage_over(
            np.asarray(_Lease(self._segments[number], number, nbytes, self.returned))
        )

    def _collect(self) -> None:
        for number in _taken(self.returned):
            self._users[number] -= 1
            if not self._users[number]:
                self._idle.append(number)
        while len(self._idle) > MOST_IDLE_SEGMENTS:
            number = self._idle.pop(0)
            del self._segments[number], self._users[number]
            self._channel.send(("unmap", number))

    def _new_segment(self, nbytes: int) -> int:
        number, descriptor = next(self._numbers), anonymous_file(nbytes)
        try:
            self._segments[number] = Mapping(descriptor, nbytes, shared=True)
            self._channel.send(("map", (number, nbytes)), descriptor)
        finally:
            os.close(descriptor)
        return number


def _in_segment(number: int, nbytes: int) -> Storage:
    raise RuntimeError("only the loader that a batch was sent to can unpack it")


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reduce: Callable[[Storage], tuple[Any, ...]]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reduce_storage = reduce

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Storage):
            return self._reduce_storage(obj)
        if (
            type(obj) is Tensor
            and obj.is_cpu
            and 2 * obj.numel() * obj.itemsize < obj._storage.nbytes
        ):
            if isinstance(obj._storage.owner, _Lease):
                return NotImplemented
            # Send a copy, not the dataset that it is a view of.
            own = obj.detach().clone().requires_grad_(obj.requires_grad)
            return *pickling.reduce(own)[:2], pickling.attributes_of(obj) or None
        return NotImplemented


class Inbox:
    """The parent's end of the connection."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._segments: dict[int, Mapping] = {}
        self._returned: deque[int] = deque()

    def send(self, kind: str, content: Any = None) -> None:
        self.channel.send((kind, content, _taken(self._returned)))

    def receive(self) -> tuple[str, Any] | None:
        """Returns the worker's reply, or None if the message only announced a segment."""
        (kind, content), descriptors = self.channel.receive()
        if kind == "map":
            if not descriptors:
                raise RuntimeError("a DataLoader cannot receive a batch: too many open files")
            try:
                self._segments[content[0]] = Mapping(descriptors[0], content[1], shared=True)
            finally:
                os.close(descriptors[0])
        elif kind == "unmap":
            del self._segments[content]
        else:
            return kind, content
        return None

    def unpack(self, content: Any) -> Any:
        if isinstance(content, tuple):
            content = self._storage(*content).host_bytes().tobytes()
        unpacker = _Unpacker(io.BytesIO(content))
        unpacker.in_segment = self._storage
        return unpacker.load()

    def close(self) -> None:
        self.channel.socket.close()
        self._segments.clear()  # A batch that is still in use keeps its own mapping.

    def _storage(self, number: int, nbytes: int) -> Storage:
        lease = _Lease(self._segments[number], number, nbytes, self._returned)
        return storage_over(np.asarray(lease))


class _Unpacker(pickle.Unpickler):
    in_segment: Callable[[int, int], Storage]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.in_segment if found is _in_segment else found
