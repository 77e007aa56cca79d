"""The number of threads that the C kernels use. The reference backend leaves this to NumPy."""

from __future__ import annotations

import os
from collections.abc import Callable

_count: int | None = None
_listeners: list[Callable[[int], None]] = []


def get_num_threads() -> int:
    """Returns the number of threads. It defaults to `OMP_NUM_THREADS`, or else the usable cores."""
    if _count is not None:
        return _count
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    if wanted.isdecimal() and int(wanted) > 0:
        return int(wanted)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_num_threads(count: int, /) -> None:
    """Sets how many threads share the work of one op, the calling thread included."""
    global _count
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise RuntimeError(f"set_num_threads(): expected a positive int, not {count!r}")
    for listener in _listeners:
        listener(count)
    _count = count


def follow(listener: Callable[[int], None]) -> None:
    """Calls `listener` with the number of threads, now and whenever it changes."""
    _listeners.append(listener)
    listener(get_num_threads())
