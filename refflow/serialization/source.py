"""A file that is being read, whose every claim about sizes is checked before it is believed."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

from refflow.core.mappings import Mapping
from refflow.core.storage import Array, Storage, host_storage, storage_over

WIDEST_ALIGNMENT = 16  # that of complex128


class CheckpointError(pickle.UnpicklingError, RuntimeError):
    """A file is damaged, is no checkpoint, or asks for something that is not allowed."""


class EmptyFileError(CheckpointError, EOFError):
    """A file has no bytes left to read."""


def corrupt(reason: object) -> CheckpointError:
    return CheckpointError(f"it is corrupt: {reason}")


class Source:
    """A binary file, from its present position to its end. Positions are the file's own."""

    def __init__(self, file: Any, mmap: bool = False) -> None:
        if not isinstance(file.read(0), bytes):
            raise TypeError("load(): the file must be open in binary mode")
        if not hasattr(file, "readinto") or not getattr(file, "seekable", lambda: False)():
            file = io.BytesIO(file.read())
        self.file = file
        self.start: int = file.tell()
        file.seek(0, io.SEEK_END)
        self.end: int = file.tell()
        file.seek(self.start)
        self._mapped = np.asarray(Mapping(file.fileno(), self.end, shared=False)) if mmap else None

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
        self.require(position, len(destination), what)
        self.file.seek(position)
        rest = destination.data
        while rest:
            if not (count := self.file.readinto(rest)):
                raise CheckpointError(f"it was truncated while {what} was being read")
            rest = rest[count:]

    def maps(self, position: int, alignment: int = WIDEST_ALIGNMENT) -> bool:
        """Whether `storage` leaves the bytes in the file until they are used."""
        return self._mapped is not None and position % alignment == 0

    def storage(
        self, position: int, nbytes: int, what: str, alignment: int = WIDEST_ALIGNMENT
    ) -> Storage:
        self.require(position, nbytes, what)
        if self._mapped is not None and self.maps(position, alignment):
            return storage_over(self._mapped[position : position + nbytes])
        storage = host_storage(nbytes)
        self.fill(storage.host_bytes(), position, what)
        return storage
