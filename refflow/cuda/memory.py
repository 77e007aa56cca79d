"""How much of a GPU's memory tensors hold. Without a GPU all of it is 0."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from refflow.core.tensor.devices import Device
from refflow.cuda.gpus import gpu_of, index_of

if TYPE_CHECKING:
    from refflow._cuda.runtime.memory import Pool

_STATISTICS = {
    "allocated_bytes.all.current": "allocated",
    "allocated_bytes.all.peak": "peak_allocated",
    "reserved_bytes.all.current": "reserved",
    "reserved_bytes.all.peak": "peak_reserved",
    "num_alloc_retries": "retries",
    "num_ooms": "refusals",
}


def _pools() -> dict[int, Pool]:
    """Nothing can have been allocated before the backend was imported."""
    pools = getattr(sys.modules.get("refflow._cuda.runtime.memory"), "pools", {})
    return {gpu.index: pool for gpu, pool in list(pools.items())}


def memory_stats(device: Device | None = None) -> dict[str, int]:
    """Those of PyTorch's statistics that refflow's allocator has too, under the same names."""
    pool = _pools().get(index_of(device))
    return {key: getattr(pool, name) if pool else 0 for key, name in _STATISTICS.items()}


def memory_allocated(device: Device | None = None) -> int:
    """The bytes that tensors hold, each rounded up to its block."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Device | None = None) -> int:
    """The most since the start, or since `reset_peak_memory_stats`."""
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: Device | None = None) -> int:
    """The bytes that tensors hold, and those that are cached."""
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: Device | None = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: Device | None = None) -> None:
    if pool := _pools().get(index_of(device)):
        pool.peak_allocated, pool.peak_reserved = pool.allocated, pool.reserved


def mem_get_info(device: Device | None = None) -> tuple[int, int]:
    """The GPU's free and total bytes, as its driver counts them."""
    free, total = gpu_of(device).call("cuMemGetInfo")
    return free, total


def empty_cache() -> None:
    """Gives every GPU's unused memory back to the driver. It waits for the GPUs."""
    for pool in _pools().values():
        pool.empty_cache()


reset_max_memory_allocated = reset_peak_memory_stats
