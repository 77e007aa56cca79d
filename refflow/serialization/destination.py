"""A file that is being written. A path holds its old content or its new one, and never a part."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from refflow.serialization import drafts

File = str | os.PathLike[str] | IO[bytes]

_LARGEST_WRITE = 64 << 20  # some file objects copy all that they are given


class MissingFolderError(FileNotFoundError, RuntimeError):
    """Also a RuntimeError, since that is what PyTorch raises."""


class Destination:
    """Writes only forwards, so that a pipe will do, and counts the bytes."""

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
                with suppress(OSError):  # only root may give a file away
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                with suppress(OSError):  # some file systems have no modes
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the rename and lose the data
            os.replace(file.name, target)  # while it is still open, and so locked
        except BaseException:
            with suppress(OSError):
                os.unlink(file.name)
            raise
