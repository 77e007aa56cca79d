"""PyTorch's `cuda` namespace, and control over the ops that the GPU hands back to the host.

refflow uses one GPU: the first that `CUDA_VISIBLE_DEVICES` allows. Each function imports the
backend when it is called, so that `import refflow` does not.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from refflow.core import devices
from refflow.core.backend import BackendUnavailableError
from refflow.cuda import amp
from refflow.cuda.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from refflow.cuda.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)

if TYPE_CHECKING:
    from refflow._cuda.driver import Gpu

__all__ = [
    "amp",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_strict",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "round_trips",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_strict",
    "synchronize",
]


def _gpu(device: devices.Device | None = None) -> Gpu:
    from refflow._cuda import driver

    if device is not None:
        driver.check_device(devices.device(device))
    gpu = driver.gpu()
    gpu.check_process()
    return gpu


def is_available() -> bool:
    """Whether CUDA can run. If it cannot, `set_backend("cuda")` says what is missing."""
    try:
        _gpu()
    except BackendUnavailableError:
        return False
    return True


def device_count() -> int:
    """How many GPUs refflow can use: 1 or 0."""
    return int(is_available())


def current_device() -> int:
    """The index of the GPU that `device="cuda"` means."""
    _gpu()
    return 0


def set_device(device: devices.Device) -> None:
    """Checks that `device` is the one GPU."""
    _gpu(device)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether the GPU can compute in bfloat16, which any can that refflow runs on."""
    return is_available()


def get_device_name(device: devices.Device | None = None) -> str:
    """The GPU's model, as its driver names it."""
    return _gpu(device).name


def synchronize(device: devices.Device | None = None) -> None:
    """Waits for the GPU, and raises the error of any kernel that has failed since the last wait."""
    from refflow._cuda import failures

    _gpu(device).call("cuCtxSynchronize")
    failures.check()


def round_trips() -> Counter[str]:
    """How often the host has had to compute each primitive, for want of a CUDA kernel."""
    from refflow._cuda.round_trips import counts

    return counts.copy()


def set_strict(strict: bool) -> None:
    """Makes a round trip through the host an error, in every thread, as `REFFLOW_CUDA_STRICT=1`.

    Random numbers are still drawn on the host.
    """
    from refflow._cuda import round_trips

    if not isinstance(strict, bool):
        raise TypeError(f"set_strict(): strict must be a bool, not {strict!r}")
    round_trips.strict = strict


def is_strict() -> bool:
    """Whether a round trip through the host is an error."""
    from refflow._cuda import round_trips

    return round_trips.strict
