"""Queries the available GPUs, and selects the one that `"cuda"` refers to."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from refflow.core import state
from refflow.core.dispatch.backend import BackendUnavailableError
from refflow.core.dispatch.queues import flush_queue
from refflow.core.tensor import Tensor, devices
from refflow.core.tensor.devices import Device

if TYPE_CHECKING:
    from refflow._cuda.runtime.driver import Gpu


def index_of(device: Device | None) -> int:
    found = devices.placed("cuda" if device is None else device)
    if found.index is None:
        raise ValueError(f"expected a cuda device, not {device}")
    return found.index


def gpu_of(device: Device | None) -> Gpu:
    from refflow._cuda.runtime import driver

    return driver.gpu(index_of(device))


def is_available() -> bool:
    """Whether CUDA can run. If it cannot, `set_backend("cuda")` says what is missing."""
    try:
        gpu_of(None)
    except BackendUnavailableError:
        return False
    return True


def device_count() -> int:
    """Returns the number of GPUs that `CUDA_VISIBLE_DEVICES` allows, or 0 if CUDA cannot run."""
    from refflow._cuda.runtime import driver

    return driver.device_count() if is_available() else 0


def init() -> None:
    """Starts CUDA now, and not at its first use."""
    gpu_of(None).enter()


def is_initialized() -> bool:
    """Whether the driver has been started, which even `is_available` does."""
    return bool(getattr(sys.modules.get("refflow._cuda.runtime.driver"), "started", None))


def current_device() -> int:
    """Returns the index of the GPU that `device="cuda"` refers to."""
    return gpu_of(None).index


def _is_nowhere(device: Device | None) -> bool:
    return isinstance(device, int) and device < 0


def set_device(device: Device) -> None:
    """Sets the current GPU. A negative index changes nothing.

    A call in the main thread also applies to the threads that have not chosen a GPU themselves.
    """
    if _is_nowhere(device):
        return
    index = gpu_of(device).index
    if state.thread.gpu is None and threading.current_thread() is threading.main_thread():
        state.process.gpu = index
    else:
        _override(index)


def _override(index: int | None) -> int | None:
    """Sets this thread's own GPU, and returns its previous one."""
    outer, state.thread.gpu = state.thread.gpu, index
    return outer


class device:
    """Makes a GPU the thread's current one inside the block. None or -1 changes nothing."""

    def __init__(self, device: Device | None) -> None:
        self.idx = -1 if device is None or _is_nowhere(device) else index_of(device)
        self._outer: list[int | None] = []

    def __enter__(self) -> None:
        if self.idx >= 0:
            self._outer.append(_override(gpu_of(self.idx).index))

    def __exit__(self, *error: object) -> None:
        if self.idx >= 0:
            _override(self._outer.pop())


class device_of(device):
    """Makes a tensor's GPU the current one inside the block, if the tensor is on a GPU."""

    def __init__(self, obj: Tensor) -> None:
        super().__init__(obj.device.index)


@dataclass(frozen=True)
class Properties:
    """The properties that the driver reports for a GPU. Sizes are in bytes."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    regs_per_multiprocessor: int
    shared_memory_per_block: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    warp_size: int
    L2_cache_size: int
    is_integrated: int


_ATTRIBUTES = (  # the driver's names for the fields after `total_memory`
    "MULTIPROCESSOR_COUNT",
    "MAX_THREADS_PER_MULTIPROCESSOR",
    "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "MAX_SHARED_MEMORY_PER_BLOCK",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "WARP_SIZE",
    "L2_CACHE_SIZE",
    "INTEGRATED",
)


def get_device_properties(device: Device | None = None) -> Properties:
    gpu = gpu_of(device)
    return Properties(gpu.name, *gpu.capability, gpu.total_memory, *map(gpu.attribute, _ATTRIBUTES))


def get_device_name(device: Device | None = None) -> str:
    """The GPU's model, as its driver names it."""
    return gpu_of(device).name


def get_device_capability(device: Device | None = None) -> tuple[int, int]:
    return gpu_of(device).capability


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether bfloat16 works. GPUs before sm_80 emulate it in float32."""
    return is_available() and (including_emulation or get_device_capability() >= (8, 0))


def synchronize(device: Device | None = None) -> None:
    """Waits for the GPU, and raises the error of any kernel that has failed since the last wait."""
    from refflow._cuda.runtime import failures, ordering

    gpu = gpu_of(device)
    flush_queue()
    ordering.queue_everything()
    gpu.call("cuCtxSynchronize")
    failures.check_all_streams(gpu)
