"""Host memory that is mapped from a file, or that processes share.

Shared memory has no name. It travels as a file descriptor, so the system frees it with the last
process that uses it, however that process ends.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
import threading
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from refflow.core.tensor.storage import Region, Storage, storage_over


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

    is_implicit = False  # whether it was made to send a tensor, and not at the program's request
    replaced: object = None  # the memory that its storage had before, if an op may still read that

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.descriptor = descriptor
        super().__init__(descriptor, nbytes, shared=True)
        _make_room_above(descriptor)

    def __del__(self, close: Any = os.close) -> None:
        super().__del__()
        close(self.descriptor)


def _make_room_above(descriptor: int) -> None:
    """Each shared storage is an open file, and the usual soft limit on those is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * descriptor and soft != hard:
        wanted = 4 * soft if hard == resource.RLIM_INFINITY else min(4 * soft, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_by_file: weakref.WeakValueDictionary[tuple[int, int, int], SharedMapping]
_by_file = weakref.WeakValueDictionary()
_moving = threading.RLock()


def _renew_lock() -> None:
    global _moving
    _moving = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _mapping_of(descriptor: int, nbytes: int) -> SharedMapping:
    """Takes over the descriptor. Memory that arrives again costs no second one."""
    status = os.fstat(descriptor)
    key = status.st_dev, status.st_ino, nbytes
    if (mapping := _by_file.get(key)) is None:
        mapping = _by_file[key] = SharedMapping(descriptor, nbytes)
    else:
        os.close(descriptor)
    return mapping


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


def share(storage: Storage, keep_old: bool = False) -> SharedMapping:
    """Moves a storage to shared memory, unless it is there. `keep_old` keeps the old allocated."""
    with _moving:  # two queues may send one tensor at once
        if isinstance(owner := storage.owner, SharedMapping):
            return owner
        old = storage.host_bytes()
        mapping = _mapping_of(anonymous_file(storage.nbytes), storage.nbytes)
        np.asarray(mapping)[:] = old
        if keep_old:
            mapping.replaced = old
        else:
            storage.leave_host()
        _live_in(storage, mapping)
        return mapping


def shared_storage(descriptor: int, nbytes: int) -> Storage:
    """A storage whose writes reach an open file. It takes over the descriptor."""
    storage = Storage(nbytes)
    _live_in(storage, _mapping_of(descriptor, nbytes))
    return storage


def private_storage(descriptor: int, nbytes: int) -> Storage:
    """A storage that reads an open file on demand, and keeps its writes to itself."""
    return storage_over(np.asarray(Mapping(descriptor, nbytes, shared=False)))


def _live_in(storage: Storage, mapping: SharedMapping) -> None:
    memory = np.asarray(mapping)
    storage.loans += 1  # another process may write at any time
    storage.bytes, storage.address, storage.read_only = memory, mapping.address, False
