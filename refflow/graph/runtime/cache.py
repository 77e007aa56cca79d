"""The one cache, bounded in bytes, that holds optimised programs and precomputed weights."""

from __future__ import annotations

import mmap
import os
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any


def _default_capacity() -> int:
    """Returns an eighth of the machine's memory."""
    with suppress(AttributeError, OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8
    return 1 << 30


class Cache:
    """Evicts the entries that were used longest ago.

    Finalizers remove entries at any moment, so there is no lock, and each step tolerates a missing
    key.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def peek(self, key: Hashable) -> Any:
        """Does what `get` does, without counting as a use."""
        return self._entries.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        self.discard(key)
        self._entries[key] = value, nbytes
        self.nbytes += nbytes
        with suppress(KeyError):
            while self.nbytes > self.capacity:
                _, (_, freed) = self._entries.popitem(last=False)
                self.nbytes -= freed

    def discard(self, key: Hashable) -> None:
        _, freed = self._entries.pop(key, (None, 0))
        self.nbytes -= freed

    def clear(self) -> None:
        for key in list(self._entries):
            self.discard(key)


cache = Cache(_default_capacity())


def reset() -> None:
    """Frees the graphs of all compiled functions and all precomputed weights."""
    cache.clear()
