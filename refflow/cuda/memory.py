"""How much of the GPU's memory tensors hold. Without a GPU all of it is 0."""

from __future__ import annotations

import sys
from typing import Any

from refflow.core.devices import Device


def _buffers() -> Any:
    """Nothing can have been allocated before the backend was imported."""
    return getattr(sys.modules.get("refflow._cuda.memory"), "Buffer", None)


def memory_allocated(device: Device | None = None) -> int:
    return getattr(_buffers(), "allocated", 0)


def max_memory_allocated(device: Device | None = None) -> int:
    """The most since the start, or since `reset_peak_memory_stats`."""
    return getattr(_buffers(), "peak", 0)


def reset_peak_memory_stats(device: Device | None = None) -> None:
    if buffers := _buffers():
        buffers.peak = buffers.allocated


def empty_cache() -> None:
    """Gives unused memory back to the driver, which a tensor already does when it dies."""


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
reset_max_memory_allocated = reset_peak_memory_stats
