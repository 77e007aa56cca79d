"""Reads a checkpoint file, and checks every size in it against the size of the file."""

from __future__ import annotations

import io
import mmap
import os
import pickle
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from refflow.core.interop.mappings import Mapping
from refflow.core.tensor.storage import Array, Storage, host_storage, storage_over
from refflow.core.threads import get_num_threads
from refflow.serialization import checksums

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

WIDEST_ALIGNMENT = 16  # This is the alignment of complex128.
_HUGE_PAGE = 2 << 20
_MOST_THREADS = 8  # More threads would only wait for the memory or the disk.


class CheckpointError(pickle.UnpicklingError, RuntimeError):
    """The file is damaged, is not a checkpoint, or asks for something that is not allowed."""


class EmptyFileError(CheckpointError, EOFError):
    """A file has no bytes left to read."""


def corrupt(reason: object) -> CheckpointError:
    return CheckpointError(f"it is corrupt: {reason}")


def _new_storage(nbytes: int) -> Storage:
    """Allocates on huge pages if possible, since faulting in small pages is slower than reading."""
    if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # The system has no huge pages, or no memory.
            pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            memory = np.frombuffer(pages, np.uint8)
            start = -memory.ctypes.data % _HUGE_PAGE
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
            return storage_over(memory[start : start + nbytes])
    return host_storage(nbytes)


class Source:
    """A binary file from its current position to its end. Positions are absolute in the file."""

    def __init__(self, file: Any, mmap: bool = False) -> None:
        if not isinstance(file.read(0), bytes):
            raise TypeError("load(): the file must be open in binary mode")
        if not hasattr(file, "readinto") or not getattr(file, "seekable", lambda: False)():
            file = io.BytesIO(file.read())
        self.file = file
        # Other file objects, such as gzip's, may decode what their descriptor holds.
        is_plain = type(file) is io.BufferedReader and type(file.raw) is io.FileIO
        self._descriptor: int | None = file.fileno() if is_plain else None
        self._pool: ThreadPoolExecutor | None = None
        self.start: int = file.tell()
        file.seek(0, io.SEEK_END)
        self.end: int = file.tell()
        file.seek(self.start)
        self._mapped = np.asarray(Mapping(file.fileno(), self.end, shared=False)) if mmap else None

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *error: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def require(self, position: int, nbytes: int, what: str) -> None:
        if nbytes < 0 or position < 0:
            raise corrupt(f"{what} has a negative size or position")
        if position + nbytes > self.end:
            raise CheckpointError(
                f"it is truncated, or a size in it is wrong: {what} needs {nbytes:,} bytes, "
                f"but only {max(self.end - position, 0):,} are left"
            )

    def read(self, position: int, nbytes: int, what: str) -> bytes:
        self.require(position, nbytes, what)
        content = np.empty(nbytes, np.uint8)
        self.fill(content, position, what)
        return content.tobytes()

    def fill(self, destination: Array, position: int, what: str) -> None:
        self._scan(destination, position, len(destination), what, check=False)

    def _scan(
        self, destination: Array | None, position: int, nbytes: int, what: str, check: bool
    ) -> int:
        """Reads bytes, into `destination` if there is one. With `check`, returns their CRC-32."""
        self.require(position, nbytes, what)

        def read_piece(span: tuple[int, int]) -> int:
            start, end = span
            room = (
                np.empty(end - start, np.uint8) if destination is None else destination[start:end]
            )
            self._read_into(room.data, position + start, what)
            return zlib.crc32(room.data) if check else 0

        if nbytes <= checksums.PIECE:
            return read_piece((0, nbytes))
        spans = checksums.pieces(nbytes)
        threads = 1 if self._descriptor is None else min(get_num_threads(), _MOST_THREADS)
        if (threads := min(threads, len(spans) // 2)) < 2:
            return checksums.combined(map(read_piece, spans))
        from concurrent.futures import ThreadPoolExecutor  # It is slow to import.

        self._pool = self._pool or ThreadPoolExecutor(_MOST_THREADS - 1)
        first, *others = (
            spans[len(spans) * each // threads : len(spans) * (each + 1) // threads]
            for each in range(threads)
        )
        started = [self._pool.submit(list, map(read_piece, share)) for share in others]
        own = [read_piece(span) for span in first]
        return checksums.combined(own + [each for share in started for each in share.result()])

    def _read_into(self, rest: memoryview, position: int, what: str) -> None:
        while rest:
            if self._descriptor is None:
                self.file.seek(position)
                count = self.file.readinto(rest)
            else:
                count = os.preadv(self._descriptor, [rest], position)
            if not count:
                raise CheckpointError(f"it was truncated while {what} was being read")
            rest, position = rest[count:], position + count

    def storage(
        self,
        position: int,
        nbytes: int,
        what: str,
        alignment: int = WIDEST_ALIGNMENT,
        checksum: int | None = None,
    ) -> Storage:
        """Returns the bytes as a storage, mapped if requested, and verifies `checksum` if given."""
        self.require(position, nbytes, what)
        if self._mapped is not None and position % alignment == 0:
            storage, destination = storage_over(self._mapped[position : position + nbytes]), None
            if checksum is None:
                return storage
        else:
            storage = _new_storage(nbytes)
            destination = storage.host_bytes()
        # A mapped storage is checked through a small buffer, so it still takes no memory.
        found = self._scan(destination, position, nbytes, what, check=checksum is not None)
        if checksum is not None and found != checksum:
            raise corrupt(f"{what} fails its checksum")
        return storage
