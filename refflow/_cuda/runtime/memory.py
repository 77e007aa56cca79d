"""A caching allocator, because `cuMemAlloc` is slow and `cuMemFree` waits for the GPU.

Sizes are rounded up to a size class. When a buffer dies, its address goes at once on the free list
of its class and stream. That is safe, because its next user works on the same stream, after the
kernels that still use it. There are no locks, because `__del__` may run inside any of this code,
and list operations are atomic.
"""

from __future__ import annotations

import gc
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from refflow._cuda.runtime import ordering, pinning
from refflow._cuda.runtime.driver import DriverError, Gpu, gpu
from refflow.core.tensor.storage import Array, OutOfMemoryError

SMALLEST_BLOCK = 512

# Without caching each buffer is an allocation of its exact size, so a checker sees an overrun.
caching = os.environ.get("REFFLOW_CUDA_NO_CACHING", "0") in ("", "0")


def size_class(nbytes: int) -> int:
    """Rounds a size up.

    With eight classes per doubling, less than a ninth of a large block is wasted.
    """
    step = max(SMALLEST_BLOCK, (1 << nbytes.bit_length()) >> 4)
    return -(-nbytes // step) * step


class RecordingError(Exception):
    """A kernel needs a transfer to or from the host while a CUDA Graph is being recorded."""


class Pool:
    """One GPU's memory. `allocated` bytes are in buffers; `reserved` ones include the cache."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.allocated = self.peak_allocated = self.reserved = self.peak_reserved = 0
        self.retries = self.refusals = 0
        # Keyed by stream and size.
        self.free_lists: dict[tuple[int, int], list[int]] = defaultdict(list)
        # Freed blocks that other streams may still be using.
        self.returning: list[tuple[int, _Shared]] = []
        self.recorders: dict[int, tuple[int, list[Buffer]]] = {}  # See `keeping`.

    def fill(self, buffer: Buffer, size: int, stream: int | None = None) -> None:
        """Finds memory for a buffer, by default for use on this thread's stream."""
        self._take_back()
        stream = self.gpu.stream if stream is None else stream
        free_list: Any = self.free_lists[stream, size]
        if not size:
            address, free_list = 0, _Nowhere()
        elif stream in self.recorders:
            address, size = free_list.pop() if free_list else self._keep(stream, size), 0
        elif not caching:
            size = buffer.nbytes
            address, free_list = self._reserve(size, size), _ToDriver(self, size)
        else:
            try:
                address = free_list.pop()
            except IndexError:
                address = self._reserve(size, buffer.nbytes)
        buffer.address, buffer.size, buffer.free_list, buffer.pool = address, size, free_list, self
        self.allocated += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)

    @contextmanager
    def keeping(self, stream: int, home: int) -> Iterator[list[Buffer]]:
        """While `stream` records, serves its allocations from buffers of `home`.

        Yields their list.
        """
        owners: list[Buffer] = []
        self.recorders[stream] = home, owners
        try:
            yield owners
        finally:
            for key in [key for key in list(self.free_lists) if key[0] == stream]:
                del self.free_lists[key]
            del self.recorders[stream]

    def _keep(self, stream: int, size: int) -> int:
        home, owners = self.recorders[stream]
        owner = object.__new__(Buffer)
        owner.nbytes = size
        self.fill(owner, size, home)
        owners.append(owner)
        return owner.address

    def empty_cache(self) -> None:
        self._take_back()
        blocks = []
        for (stream, size), free_list in list(self.free_lists.items()):
            with suppress(IndexError):
                while stream not in self.recorders:
                    blocks.append((free_list.pop(), size))
        if blocks:
            self.gpu.call("cuCtxSynchronize")
        for address, size in blocks:
            self.release(address, size)

    def release(self, address: int, size: int) -> None:
        self.reserved -= size
        self.gpu.call("cuMemFree", address)

    def _take_back(self) -> None:
        with suppress(IndexError):
            while self.returning:
                address, shared = self.returning.pop()
                for other in shared.streams:
                    ordering.follow(self.gpu, shared.home, *other)
                shared.free_list.append(address)

    def _reserve(self, size: int, asked: int) -> int:
        address = self._try(size)
        if not address:
            self.retries += 1
            gc.collect()  # Tensors in dead reference cycles still hold their memory.
            self.empty_cache()
            address = self._try(size)
        if not address:
            self.refusals += 1
            free, total = self.gpu.call("cuMemGetInfo")
            raise OutOfMemoryError(
                f"CUDA out of memory: cannot allocate {asked:,} bytes on cuda:{self.gpu.index} "
                f"({self.gpu.name}); {free:,} of its {total:,} are free, and tensors of this "
                f"process hold {self.allocated:,}"
            )
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return address

    def _try(self, size: int) -> int:
        try:
            return int(self.gpu.call("cuMemAlloc", size)[0]) if size <= self.gpu.total_memory else 0
        except DriverError as error:
            if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            return 0


pools: dict[Gpu, Pool] = {}


def pool_of(gpu: Gpu) -> Pool:
    return pools.get(gpu) or pools.setdefault(gpu, Pool(gpu))


class _Nowhere:
    """Stands in for a free list, for memory that another owner frees."""

    def append(self, address: int) -> None:
        pass


class _ToDriver:
    """Stands in for a free list when caching is off, and frees the memory at once."""

    def __init__(self, pool: Pool, size: int) -> None:
        self.pool, self.size = pool, size

    def append(self, address: int, quietly: Any = suppress) -> None:
        # The process may be a fork or be exiting. If the context is broken, the next call reports
        # it.
        with quietly(Exception):
            self.pool.release(address, self.size)


class _Shared:
    """Stands in for the free list of the stream `home`, for memory that other streams use too."""

    def __init__(self, pool: Pool, free_list: list[int]) -> None:
        self.pool, self.free_list = pool, free_list
        self.home = next(key[0] for key, each in list(pool.free_lists.items()) if each is free_list)
        self.streams: set[tuple[Gpu, int]] = set()

    def append(self, address: int) -> None:
        self.pool.returning.append((address, self))


class Buffer:
    """Bytes on a GPU, which are freed with this object. Kernels that use them finish first."""

    __slots__ = ("address", "free_list", "nbytes", "pool", "size")
    address: int
    free_list: Any
    pool: Pool
    size: int  # The bytes that it takes from the pool.

    def __init__(self, nbytes: int, on: Gpu | None = None) -> None:
        self.nbytes = nbytes
        pool_of(on or gpu()).fill(self, size_class(nbytes))

    def borrow(self, address: int, nbytes: int, on: Gpu) -> None:
        """Initialises a buffer, in place of `__init__`, on memory that another owner frees."""
        self.address, self.nbytes, self.size = address, nbytes, 0
        self.pool, self.free_list = pool_of(on), _Nowhere()

    def note_use(self, on: Gpu, stream: int) -> None:
        """Prevents reuse of the memory until that stream has finished with it too."""
        if type(self.free_list) is list:
            self.free_list = _Shared(self.pool, self.free_list)
        if type(self.free_list) is _Shared:
            self.free_list.streams.add((on, stream))

    def write(self, source: Array, offset: int = 0) -> None:
        """Uploads a contiguous array, which the caller may change as soon as this returns."""
        self._refuse_if_recording()
        if source.nbytes:
            pinning.upload(self.pool.gpu, self.address + offset, source)

    def read(self, destination: Array, offset: int = 0) -> None:
        """Fills a contiguous array, once the stream's earlier kernels have finished."""
        self._refuse_if_recording()
        if size := destination.nbytes:
            on, source = self.pool.gpu, self.address + offset
            on.call("cuMemcpyDtoHAsync", destination.ctypes.data, source, size, on.stream)
            on.call("cuStreamSynchronize", on.stream)

    def _refuse_if_recording(self) -> None:
        if self.pool.recorders and self.pool.gpu.stream in self.pool.recorders:
            raise RecordingError

    def __del__(self) -> None:
        try:
            self.pool.allocated -= self.size
        except AttributeError:  # The allocation failed.
            return
        self.free_list.append(self.address)
