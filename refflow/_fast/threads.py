"""How many threads the kernels use. The pool itself is csrc/pool.c."""

from __future__ import annotations

import os
from math import ceil
from pathlib import Path

from refflow._fast.native import lib


def get_num_threads() -> int:
    return int(lib.get_num_threads())


def set_num_threads(count: int) -> None:
    """Sets the size of the pool, the calling thread included. Workers start on first need."""
    if count < 1:
        raise RuntimeError(f"set_num_threads(): expected a positive number, not {count}")
    lib.set_num_threads(min(count, lib.MAX_THREADS))


def default_num_threads() -> int:
    """`OMP_NUM_THREADS`, as in PyTorch, or else one for each core that the process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    # Two hardware threads of a core share its arithmetic units, so they count once.
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")  # a container's share
    return min(len(cores), ceil(int(quota) / int(period))) if quota.isdecimal() else len(cores)


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
