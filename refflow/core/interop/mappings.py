"""Host memory that is mapped from a file, or that is shared between processes.

Shared memory is anonymous and is sent as a file descriptor. The system therefore frees it when the
last process that uses it ends, however that happens.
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
    """Loads libc for its `mmap` and `munmap`.

    Python's own `mmap` keeps a file descriptor open for each mapping, and would soon use them up.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class Mapping(Region):
    """Maps the first `nbytes` of an open file. Writes reach the file only if it is `shared`."""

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
    """A mapping that can be sent to other processes. It takes ownership of the descriptor."""

    is_implicit = False  # Whether sending a tensor created it, rather than a request to share.
    replaced: object = None  # The storage's previous memory, if a running op may still read it.

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.descriptor = descriptor
        super().__init__(descriptor, nbytes, shared=True)
        _make_room_above(descriptor)

    def __del__(self, close: Any = os.close) -> None:
        super().__del__()
        close(self.descriptor)


def _make_room_above(descriptor: int) -> None:
    """Raises the limit on open files once `descriptor` is more than half of it.

    The limit is often only 1,024, and each shared storage keeps one file open.
    """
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
    """Maps a file and takes ownership of its descriptor. A file that is already mapped
    is reused.
    """
    status = os.fstat(descriptor)
    key = status.st_dev, status.st_ino, nbytes
    if (mapping := _by_file.get(key)) is None:
        mapping = _by_file[key] = SharedMapping(descriptor, nbytes)
    else:
        os.close(descriptor)
    return mapping


def anonymous_file(nbytes: int) -> int:
    """Returns the descriptor of a new anonymous file that is filled with zeros."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("refflow")
    else:
        import tempfile

        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, nbytes)
    return descriptor


def share(storage: Storage, keep_old: bool = False) -> SharedMapping:
    """Moves a storage to shared memory if necessary. `keep_old` keeps its old memory allocated."""
    with _moving:  # Two queues may send the same tensor at once.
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
    """Returns a storage whose writes reach an open file. It takes ownership of the descriptor."""
    storage = Storage(nbytes)
    _live_in(storage, _mapping_of(descriptor, nbytes))
    return storage


def private_storage(descriptor: int, nbytes: int) -> Storage:
    """Returns a copy-on-write storage that reads an open file on demand."""
    return storage_over(np.asarray(Mapping(descriptor, nbytes, shared=False)))


def _live_in(storage: Storage, mapping: SharedMapping) -> None:
    memory = np.asarray(mapping)
    storage.loans += 1  # Another process may write at any time.
    storage.bytes, storage.address, storage.read_only = memory, mapping.address, False
