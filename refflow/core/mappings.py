"""Host memory that is mapped from a file, or that processes share.

Shared memory has no name. It travels as a file descriptor, so the system frees it with the last
process that uses it, however that process ends.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from functools import cache
from typing import Any

import numpy as np

from refflow.core.storage import Array, Region, Storage, storage_over


@cache
def _libc() -> ctypes.CDLL:
    """Python's own `mmap` holds a descriptor for each mapping, and a process has few of those."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class Mapping(Region):
    """The start of an open file. Writes reach the file only if `shared`."""

    _length = 0

    def __init__(self, descriptor: int, nbytes: int, shared: bool) -> None:
        length, flags = max(nbytes, 1), mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc().mmap(None, length, access, flags, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {nbytes:,} bytes: {os.strerror(code)}")
        super().__init__(address, nbytes)
        self._length, self._unmap = length, _libc().munmap

    def __del__(self) -> None:
        if self._length:
            self._unmap(self.address, self._length)


class SharedMapping(Mapping):
    """A mapping that other processes can be given. It takes over the descriptor."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.descriptor = descriptor
        super().__init__(descriptor, nbytes, shared=True)

    def __del__(self, close: Any = os.close) -> None:
        super().__del__()
        close(self.descriptor)


def anonymous_file(nbytes: int) -> int:
    """The descriptor of a new file of zeros that has no name."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("refflow")
    else:
        import tempfile

        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, nbytes)
    return descriptor


def share(storage: Storage) -> None:
    """Moves a storage to shared memory. `multiprocessing` then passes it on without a copy."""
    if not isinstance(storage.owner, SharedMapping):
        memory = np.asarray(SharedMapping(anonymous_file(storage.nbytes), storage.nbytes))
        memory[:] = storage.host_bytes()
        storage.leave_host()
        _live_in(storage, memory)


def shared_storage(descriptor: int, nbytes: int) -> Storage:
    """A storage whose writes reach an open file. It takes over the descriptor."""
    storage = Storage(nbytes)
    _live_in(storage, np.asarray(SharedMapping(descriptor, nbytes)))
    return storage


def private_storage(descriptor: int, nbytes: int) -> Storage:
    """A storage that reads an open file on demand, and keeps its writes to itself."""
    return storage_over(np.asarray(Mapping(descriptor, nbytes, shared=False)))


def _live_in(storage: Storage, memory: Array) -> None:
    from multiprocessing.reduction import ForkingPickler

    storage.bytes, storage.address, storage.read_only = memory, memory.ctypes.data, False
    storage.loans += 1  # another process may write at any time
    ForkingPickler.register(type(storage), _send)


def _send(storage: Storage) -> tuple[Any, ...]:
    from multiprocessing.reduction import DupFd

    if isinstance(owner := storage.owner, SharedMapping):
        return _receive, (DupFd(owner.descriptor), storage.nbytes)
    return storage.__reduce__()


def _receive(sent: Any, nbytes: int) -> Storage:
    return shared_storage(sent.detach(), nbytes)
