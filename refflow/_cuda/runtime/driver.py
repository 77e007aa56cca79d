"""The GPUs, checked calls to their driver, and the stream that each thread is using.

A stream is identified by its GPU and its handle. Handle 0 is that GPU's default stream.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from refflow._cuda.runtime import compiler
from refflow._cuda.runtime.packages import binding, unavailable
from refflow.core.tensor import devices

ARGUMENT_BYTES = 32764  # The largest argument that a kernel can take.


class DriverError(RuntimeError):
    """A call of the CUDA driver failed. `status` is the name of its error."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


class LaunchState:
    """One thread's launch state: its current GPU and stream, and a buffer for arguments."""

    __slots__ = ("argument", "gpu", "handle", "parameters", "pointers", "streams")

    def __init__(self) -> None:
        self.gpu: Gpu | None = None  # The GPU that the thread entered last.
        # Its stream on that GPU, in the form that the bindings take fastest.
        self.handle: Any = None
        self.streams: dict[Gpu, int] = {}  # Its stream on each GPU where it has chosen one.
        # The driver reads this during each launch.
        self.argument = ctypes.create_string_buffer(ARGUMENT_BYTES)
        self.pointers = ctypes.c_void_p(ctypes.addressof(self.argument))  # An array of one pointer.
        self.parameters = ctypes.addressof(self.pointers)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lane = LaunchState()


thread = _Thread()
started: dict[int, Gpu] = {}  # Keyed by device index.
_forked = False


class Gpu:
    """A device in its primary context, which the other libraries in the process use too."""

    def __init__(self, index: int) -> None:
        self.index, self.api = index, _started_driver()
        self.launch_kernel = self.api.cuLaunchKernel
        self.side_streams: list[int] = []  # All known streams other than the default one.
        self._context: Any = None

        (self._device,) = _checked("cuDeviceGet", index)
        (name,) = _checked("cuDeviceGetName", 256, self._device)
        self.name: str = name.partition(b"\0")[0].decode()
        self.total_memory: int = _checked("cuDeviceTotalMem", self._device)[0]
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        major = self.attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability, self.architecture = (major, minor), f"sm_{major}{minor}"
        if 10 * major + minor not in (known := compiler.architectures()):
            raise unavailable(
                f"{self.name} is an {self.architecture}, and this NVRTC compiles only for "
                f"sm_{min(known)} to sm_{max(known)}"
            )

    @property
    def context(self) -> Any:
        """The context.

        It is created on first use, since it takes time and hundreds of megabytes.
        """
        check_process()
        if self._context is None:
            try:
                (self._context,) = _checked("cuDevicePrimaryCtxRetain", self._device)
            except DriverError as error:
                raise unavailable(f"{self.name} cannot be opened: {error}") from error
        return self._context

    @property
    def stream(self) -> int:
        """The stream that takes this thread's work on this GPU."""
        return thread.lane.streams.get(self, 0)

    def use_stream(self, stream: int) -> None:
        thread.lane.streams[self], thread.lane.gpu = stream, None

    def call(self, name: str, *arguments: object) -> list[Any]:
        """Calls the driver in this GPU's context, and returns its results without the status.

        The thread's own context is restored afterwards, so a finaliser may call this at any moment.
        """
        _checked("cuCtxPushCurrent", self.context)
        try:
            return _checked(name, *arguments)
        finally:
            self.api.cuCtxPopCurrent()

    def is_done(self, query: str, handle: object) -> bool:
        """Returns the answer of `cuEventQuery` or `cuStreamQuery`."""
        try:
            self.call(query, handle)
        except DriverError as error:
            if error.status != "CUDA_ERROR_NOT_READY":
                raise
            return False
        return True

    def enter(self) -> None:
        """Makes this GPU's context the thread's current one, for launches and for libraries."""
        _checked("cuCtxSetCurrent", self.context)
        lane, stream = thread.lane, self.stream
        lane.gpu, lane.handle = self, self.api.CUstream(stream) if stream else None

    def attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked("cuDeviceGetAttribute", attribute, self._device)[0])


def gpu(index: int | None = None) -> Gpu:
    """Returns a GPU, by default the one that the thread is launching on or making a kernel for.

    Raises `BackendUnavailableError`, saying what is missing, if there is no GPU to use.
    """
    if index is None:
        return thread.lane.gpu or gpu(devices.current_gpu())
    check_process()
    if index not in started:
        if not 0 <= index < (count := device_count()):
            raise RuntimeError(f"invalid device cuda:{index}: the last GPU is cuda:{count - 1}")
        started.setdefault(index, Gpu(index))
    return started[index]


def gpu_of(device: devices.device) -> Gpu:
    """Returns the GPU that computes for the tensors on a device."""
    return _backend_gpu() if device.index is None else gpu(device.index)


@cache
def _backend_gpu() -> Gpu:
    """Returns the GPU of all `cpu` tensors, which is the one that was current when first needed."""
    return gpu(devices.current_gpu())


def device_count() -> int:
    _started_driver()
    return int(_checked("cuDeviceGetCount")[0])


def check_process() -> None:
    if _forked:
        raise unavailable(
            "this process was forked from one that had started CUDA, which does not survive "
            "a fork; start it with multiprocessing's 'spawn' method instead"
        )


def _note_fork() -> None:
    global _forked
    _forked, thread.lane.gpu = True, None


@cache
def _started_driver() -> Any:
    api = binding("driver")
    try:
        (status,), (_, version) = api.cuInit(0), api.cuDriverGetVersion()
    except RuntimeError as error:  # The bindings look for the library at their first call.
        raise unavailable(
            "no NVIDIA driver (libcuda.so.1) was found, or only a very old one; install one for "
            "CUDA 13 (580 or later)"
        ) from error
    if status:
        raise unavailable(
            f"the NVIDIA driver did not start: {_describe(status)}; check that nvidia-smi lists "
            "a GPU, and that CUDA_VISIBLE_DEVICES does not hide it"
        )
    if version // 1000 < (needed := compiler.version()[0]):
        raise unavailable(f"the NVIDIA driver is for CUDA {version // 1000}; update it to {needed}")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    return api


def _checked(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(binding("driver"), name)(*arguments)
    if status:
        # Naming the error in a variable would make a cycle that keeps the callers' tensors alive.
        raise DriverError(f"{name} failed with {_describe(status)}", status.name)
    return list(results)


def _describe(status: Any) -> str:
    failed, text = binding("driver").cuGetErrorString(status)
    return str(status.name) if failed else f"{status.name} ({text.decode()})"


class Function:
    """A compiled kernel with one parameter: a struct, which the caller packs into bytes."""

    def __init__(self, source: str, name: str, gpu: Gpu) -> None:
        check_process()  # NVRTC calls the driver too.
        self._gpu, self._shared_bytes = gpu, 0
        (module,) = gpu.call("cuModuleLoadData", compiler.cubin(source, gpu.architecture))
        (self.handle,) = gpu.call("cuModuleGetFunction", module, name.encode())

    def allow_shared(self, nbytes: int) -> None:
        """Allows launches to use this much dynamic shared memory."""
        if nbytes > self._shared_bytes:
            attributes = self._gpu.api.CUfunction_attribute
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._gpu.call("cuFuncSetAttribute", self.handle, limit, nbytes)
            self._shared_bytes = nbytes

    def launch(
        self, grid: Sequence[int], block: Sequence[int], argument: bytes, shared_bytes: int = 0
    ) -> None:
        """Launches the kernel. `launch.Launcher` does the same with less overhead."""
        self.allow_shared(shared_bytes)
        self._gpu.enter()
        lane = thread.lane
        lane.argument.raw = argument
        geometry = (*three(grid), *three(block), shared_bytes)
        call = (self.handle, *geometry, lane.handle, lane.parameters, 0)
        if self._gpu.launch_kernel(*call)[0]:
            # Repeat the call through `call`, which raises the error.
            self._gpu.call("cuLaunchKernel", *call)


def three(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]


_function = cache(Function)


def function(source: str, name: str) -> Function:
    """Returns the kernel, loaded on the GPU that the thread is launching on."""
    return _function(source, name, gpu())
