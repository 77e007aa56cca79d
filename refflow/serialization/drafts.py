"""The hidden temporary files (drafts) that saves write, and the removal of abandoned ones.

A save holds a lock on its draft. The system releases the lock however the process ends, so a draft
that can be locked has been abandoned.
"""

from __future__ import annotations

import fcntl
import os
import re
import time
import zlib
from contextlib import suppress
from typing import IO

_DRAFT = re.compile(r"\..*\.refflow-(?P<host>[0-9a-f]{8})-[0-9a-f]{12}\.tmp", re.DOTALL)
_LONGEST_NAME = 48  # How many characters of the target's name a draft repeats.
_QUIET = 3600  # Seconds to spare another host's draft, whose lock may be invisible here.
_ENTRIES_PER_SAVE = 256

_saves_to_skip: dict[str, int] = {}
"""A large folder is scanned only occasionally, or filling it would take quadratic time."""


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def new_draft(folder: str, name: str) -> IO[bytes]:
    """Creates an empty draft, which stays locked until it is closed."""
    while True:
        path = f".{name[:_LONGEST_NAME]}.refflow-{_host()}-{os.urandom(6).hex()}.tmp"
        file = open(os.path.join(folder, path), "xb")  # noqa: SIM115
        with suppress(OSError):  # Without locks, no other save can consider it abandoned either.
            fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.exists(file.name):
            return file
        file.close()  # Another save removed it just before it was locked.


def remove_abandoned(folder: str, name: str) -> None:
    """Removes the drafts that killed saves left in a folder, as `name` is about to be saved."""
    if skips := _saves_to_skip.pop(folder, 0):
        _saves_to_skip[folder] = skips - 1
        return
    try:
        entries = os.listdir(folder)
    except OSError:  # A folder can be writable without being readable.
        return
    if len(entries) >= _ENTRIES_PER_SAVE:
        _saves_to_skip[folder] = len(entries) // _ENTRIES_PER_SAVE
    # Release 0.1.0 did not mark its drafts, so only those of this same file can be recognised.
    unmarked = re.compile(rf"\.{re.escape(name[:_LONGEST_NAME])}\.[0-9a-f]{{12}}\.tmp")
    for entry in entries:
        if (marked := _DRAFT.fullmatch(entry)) or unmarked.fullmatch(entry):
            with suppress(OSError):
                is_local = not marked or marked["host"] == _host()
                _remove_unless_live(os.path.join(folder, entry), is_local)


def _remove_unless_live(path: str, is_local: bool) -> None:
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if is_local or time.time() - os.fstat(descriptor).st_mtime > _QUIET:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
    finally:
        os.close(descriptor)
