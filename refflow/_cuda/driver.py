"""The one GPU that refflow uses, and checked calls of its driver.

All work goes to the default stream, so it happens in the order in which it was asked for.
"""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache
from typing import Any

from refflow._cuda import compiler
from refflow._cuda.packages import binding, unavailable
from refflow.core import devices


class DriverError(RuntimeError):
    """A call of the CUDA driver failed. `status` is the name of its error."""

    status = ""


class _Thread(threading.local):
    has_context = False


class Gpu:
    """Device 0, in its primary context: the one that other libraries in the process use too."""

    def __init__(self) -> None:
        self._api = _started_driver()
        self._thread = _Thread()
        self._forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._note_fork)

        (self._device,) = self._checked("cuDeviceGet", 0)
        (name,) = self._checked("cuDeviceGetName", 256, self._device)
        self.name: str = name.partition(b"\0")[0].decode()
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = f"sm_{major}{minor}"
        if 10 * major + minor not in compiler.architectures():
            raise unavailable(f"this NVRTC cannot compile for {self.name}, an {self.architecture}")

    def call(self, name: str, *arguments: object) -> list[Any]:
        """Calls the driver in this GPU's context, and returns what it gave besides its status."""
        self.enter()
        return self._checked(name, *arguments)

    def enter(self) -> None:
        """Makes the context current in this thread. The first thread to do so creates it."""
        if self._thread.has_context:
            return
        self.check_process()
        try:
            (context,) = self._checked("cuDevicePrimaryCtxRetain", self._device)
            self._checked("cuCtxSetCurrent", context)
        except DriverError as error:
            raise unavailable(f"{self.name} cannot be opened: {error}") from error
        self._thread.has_context = True

    def check_process(self) -> None:
        if self._forked:
            raise unavailable(
                "this process was forked from one that had started CUDA, which does not survive "
                "a fork; start it with multiprocessing's 'spawn' method instead"
            )

    def _note_fork(self) -> None:
        self._forked, self._thread.has_context = True, False

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._checked("cuDeviceGetAttribute", attribute, self._device)[0])

    def _checked(self, name: str, *arguments: object) -> list[Any]:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            error = DriverError(f"{name} failed with {_describe(status)}")
            error.status = status.name
            raise error
        return list(results)


@cache
def gpu() -> Gpu:
    """Raises `BackendUnavailableError`, saying what is missing, if there is no GPU to use."""
    return Gpu()


def check_device(device: devices.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"expected a cuda device, not {device}")
    if device.index:
        raise RuntimeError(
            f"invalid device {device}: the only GPU is cuda:0, which CUDA_VISIBLE_DEVICES chooses"
        )


def _started_driver() -> Any:
    api = binding("driver")
    try:
        (status,) = api.cuInit(0)
    except RuntimeError as error:  # the bindings look for the library at their first call
        raise unavailable("no NVIDIA driver (libcuda.so.1) was found") from error
    if status:
        raise unavailable(f"the NVIDIA driver did not start: {_describe(status)}")
    (_, version), (needed, _) = api.cuDriverGetVersion(), compiler.version()
    if version // 1000 < needed:
        raise unavailable(f"the NVIDIA driver is for CUDA {version // 1000}; update it to {needed}")
    return api


def _describe(status: Any) -> str:
    failed, text = binding("driver").cuGetErrorString(status)
    return str(status.name) if failed else f"{status.name} ({text.decode()})"


class Function:
    """A compiled kernel with one parameter: a struct, which the caller packs into bytes."""

    def __init__(self, source: str, name: str) -> None:
        self._gpu = gpu()
        self._gpu.check_process()  # NVRTC calls the driver too
        code = compiler.cubin(source, self._gpu.architecture)
        (module,) = self._gpu.call("cuModuleLoadData", code)
        (self._handle,) = self._gpu.call("cuModuleGetFunction", module, name.encode())

    def launch(
        self, grid: tuple[int, ...], block: tuple[int, ...], argument: bytes, shared_bytes: int = 0
    ) -> None:
        pointers = ctypes.c_char_p(argument)  # an array of one, which the driver reads at once
        stream = extra = 0
        where = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared_bytes, stream)
        self._gpu.call("cuLaunchKernel", self._handle, *where, ctypes.addressof(pointers), extra)


@cache
def function(source: str, name: str) -> Function:
    return Function(source, name)
