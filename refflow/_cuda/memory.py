"""Memory on the GPU."""

from __future__ import annotations

import gc
from contextlib import suppress

from refflow._cuda.driver import DriverError, gpu
from refflow.core.storage import Array


class Buffer:
    """Bytes on the GPU, which are freed with this object. Kernels that use them finish first."""

    __slots__ = ("_gpu", "address", "nbytes")
    allocated = peak = 0  # bytes, in all buffers

    def __init__(self, nbytes: int) -> None:
        self.address, self.nbytes = 0, nbytes
        self._gpu = gpu()
        if nbytes and not self._allocate(nbytes):
            gc.collect()  # tensors in dead reference cycles still hold their memory
            if not self._allocate(nbytes):
                free, total = self._gpu.call("cuMemGetInfo")
                raise RuntimeError(
                    f"CUDA out of memory: cannot allocate {nbytes:,} bytes; {free:,} of the "
                    f"{total:,} on {self._gpu.name} are free"
                )
        Buffer.allocated += nbytes
        Buffer.peak = max(Buffer.peak, Buffer.allocated)

    def _allocate(self, nbytes: int) -> bool:
        try:
            self.address = int(self._gpu.call("cuMemAlloc", nbytes)[0])
        except DriverError as error:
            if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
        return bool(self.address)

    def write(self, source: Array, offset: int = 0) -> None:
        """Uploads a contiguous array."""
        if size := source.nbytes:
            self._gpu.call("cuMemcpyHtoD", self.address + offset, source.ctypes.data, size)

    def read(self, destination: Array, offset: int = 0) -> None:
        """Fills a contiguous array, once all earlier kernels have finished."""
        if size := destination.nbytes:
            self._gpu.call("cuMemcpyDtoH", destination.ctypes.data, self.address + offset, size)

    def __del__(self) -> None:
        # Nobody could handle an error here: the process is a fork or is ending, or else the
        # context is broken and the next call will say so.
        if self.address:
            with suppress(Exception):
                Buffer.allocated -= self.nbytes
                self._gpu.call("cuMemFree", self.address)
