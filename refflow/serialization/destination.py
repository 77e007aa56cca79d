"""Writes files atomically, so that a path holds either its old content or its complete new one."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from refflow.serialization import drafts

File = str | os.PathLike[str] | IO[bytes]

_LARGEST_WRITE = 64 << 20  # Some file objects copy all the data of a write.


class MissingFolderError(FileNotFoundError, RuntimeError):
    """The folder to save in does not exist. It is also a `RuntimeError`, as in PyTorch."""


class Destination:
    """Writes sequentially, so that a pipe works too, and counts the bytes."""

    def __init__(self, file: Any) -> None:
        self._file, self._written = file, 0

    def write(self, content: Any) -> int:
        rest = memoryview(content)
        size = len(rest)
        while rest:
            part = rest[:_LARGEST_WRITE]
            count = self._file.write(part)
            rest = rest[len(part) if count is None else count :]
        self._written += size
        return size

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


@contextmanager
def writing(f: File) -> Iterator[Destination]:
    if not isinstance(f, str | os.PathLike):
        if not hasattr(f, "write"):
            raise AttributeError(f"expected a path or a file with `write`, not {type(f).__name__}")
        yield Destination(f)
        return
    try:
        old = os.stat(f)
    except FileNotFoundError:
        old = None
    target = os.path.realpath(f)
    # A device, a pipe or a deleted file that is still open has no entry that could be replaced.
    is_special = old is not None and not (stat.S_ISREG(old.st_mode) and os.path.exists(target))
    with open(f, "wb") if is_special else _replacing(target, old) as file:
        yield Destination(file)


@contextmanager
def _replacing(target: str, old: os.stat_result | None) -> Iterator[IO[bytes]]:
    folder, name = os.path.split(target)
    if not os.path.isdir(folder):
        raise MissingFolderError(errno.ENOENT, "the folder to save in does not exist", folder)
    if old is not None and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), target)
    drafts.remove_abandoned(folder, name)
    with drafts.new_draft(folder, name) as file:
        try:
            if old is not None:
                with suppress(OSError):  # Only root may change a file's owner.
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                with suppress(OSError):  # Some file systems have no modes.
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            # Otherwise a power cut could keep the rename but lose the data.
            os.fsync(file.fileno())
            os.replace(file.name, target)  # Rename it while it is still open, and so still locked.
        except BaseException:
            with suppress(OSError):
                os.unlink(file.name)
            raise
