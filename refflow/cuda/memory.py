"""Statistics on the GPU memory that tensors use. Without a GPU they are all 0."""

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
    """Returns the memory pools. There are none before the backend is imported."""
    pools = getattr(sys.modules.get("refflow._cuda.runtime.memory"), "pools", {})
    return {gpu.index: pool for gpu, pool in list(pools.items())}


def memory_stats(device: Device | None = None) -> dict[str, int]:
    """Returns the statistics of PyTorch's allocator that refflow's has too, under the
    same names.
    """
    pool = _pools().get(index_of(device))
    return {key: getattr(pool, name) if pool else 0 for key, name in _STATISTICS.items()}


def memory_allocated(device: Device | None = None) -> int:
    """Returns the bytes that tensors hold, with each rounded up to its block."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Device | None = None) -> int:
    """Returns the peak of `memory_allocated` since the start or `reset_peak_memory_stats`."""
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: Device | None = None) -> int:
    """Returns the bytes that tensors hold, plus those in the allocator's cache."""
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: Device | None = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: Device | None = None) -> None:
    if pool := _pools().get(index_of(device)):
        pool.peak_allocated, pool.peak_reserved = pool.allocated, pool.reserved


def mem_get_info(device: Device | None = None) -> tuple[int, int]:
    """Returns the GPU's free and total bytes, as its driver reports them."""
    free, total = gpu_of(device).call("cuMemGetInfo")
    return free, total


def empty_cache() -> None:
    """Gives every GPU's unused memory back to the driver. It waits for the GPUs."""
    for pool in _pools().values():
        pool.empty_cache()


reset_max_memory_allocated = reset_peak_memory_stats
