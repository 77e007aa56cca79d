"""A caching allocator, because `cuMemAlloc` is slow and `cuMemFree` waits for the GPU.

Each stream has an arena for small blocks and one for large ones, so that a small tensor that lives
long does not divide a large free block. When a buffer dies, its address goes at once on a free list
of its stream. That is safe, because its next user works on the same stream, after the kernels that
still use it. It needs no lock, which matters because `__del__` may run inside any of this code.

Small blocks have a list for each size class, and are reused from there. Large ones return to their
arena at the next allocation, where they merge with their neighbours and are split again.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from refflow._cuda.runtime import ordering, pinning
from refflow._cuda.runtime.arenas import Arena
from refflow._cuda.runtime.driver import DriverError, Gpu, gpu
from refflow.core.tensor.storage import Array, OutOfMemoryError

SMALLEST_BLOCK, LARGEST_SMALL_BLOCK = 512, 1 << 20
ANY_LARGE_SIZE = -1  # The key of the one free list that all large blocks share.

# Without caching each buffer is an allocation of its exact size, so a checker sees an overrun.
caching = os.environ.get("REFFLOW_CUDA_NO_CACHING", "0") in ("", "0")


def size_class(nbytes: int) -> int:
    """Rounds a size up. Small blocks have eight classes per doubling, and large ones any size."""
    step = SMALLEST_BLOCK
    while 16 * step <= nbytes <= LARGEST_SMALL_BLOCK:
        step *= 2
    return (nbytes + step - 1) // step * step


class RecordingError(Exception):
    """A kernel needs a transfer to or from the host while a CUDA Graph is being recorded."""


class FreeList(list[int]):
    """The addresses of blocks that were last used on `stream`."""

    def __init__(self, stream: int) -> None:
        self.stream = stream


class Pool:
    """One GPU's memory. `allocated` bytes are in buffers; `reserved` ones include the cache."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.allocated = self.peak_allocated = self.reserved = self.peak_reserved = 0
        self.retries = self.refusals = 0
        self.free_lists: dict[tuple[int, int], FreeList] = {}  # Keyed by stream and size class.
        # Freed blocks that other streams may still be using.
        self.returning: list[tuple[int, _Shared]] = []
        self.recorders: dict[int, tuple[int, list[Buffer]]] = {}  # See `keeping`.
        self._arenas: dict[tuple[int, bool], Arena] = {}  # By stream, and whether for large blocks.
        self._lock = threading.RLock()  # It guards the arenas.
        self._can_map = bool(gpu.attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"))

    def fill(self, buffer: Buffer, size: int, stream: int | None = None) -> None:
        """Finds memory for a buffer, by default for use on this thread's stream."""
        if self.returning:
            self._take_back()
        stream = self.gpu.stream if stream is None else stream
        free_list: Any
        if not size:
            address, free_list = 0, _Nowhere()
        elif stream in self.recorders:
            free_list = self._free_list(stream, size)
            address, size = free_list.pop() if free_list else self._keep(stream, size), 0
        elif not (caching and self._can_map):
            size = buffer.nbytes
            address, free_list = self._find(size, None, size), _ToDriver(self, size)
        else:
            free_list = self._free_list(
                stream, size if size <= LARGEST_SMALL_BLOCK else ANY_LARGE_SIZE
            )
            address = self._find(size, free_list, buffer.nbytes)
        buffer.address, buffer.size, buffer.free_list, buffer.pool = address, size, free_list, self
        self.allocated += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)

    def _free_list(self, stream: int, size: int) -> FreeList:
        found = self.free_lists.get((stream, size))
        if found is None:
            found = self.free_lists.setdefault((stream, size), FreeList(stream))
        return found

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
        owner = Buffer.__new__(Buffer)
        owner.nbytes = size
        self.fill(owner, size, home)
        owners.append(owner)
        return owner.address

    def empty_cache(self) -> None:
        self._take_back()
        with self._lock:
            for (stream, is_large), arena in list(self._arenas.items()):
                self._merge_free_lists(stream, is_large)
                self.reserved -= arena.trim()

    def release(self, address: int, size: int) -> None:
        self.reserved -= size
        self.gpu.call("cuMemFree", address)

    def _take_back(self) -> None:
        with suppress(IndexError):
            while self.returning:
                address, shared = self.returning.pop()
                for other in shared.streams:
                    ordering.follow(self.gpu, shared.free_list.stream, *other)
                shared.free_list.append(address)

    def _merge_free_lists(self, stream: int, is_large: bool) -> None:
        """Returns the blocks on an arena's free lists to it."""
        keys = [(stream, ANY_LARGE_SIZE)]
        if not is_large:
            keys = [key for key in list(self.free_lists) if key[0] == stream and key not in keys]
        for key in keys:
            free_list = self.free_lists[key]
            while address := pop_block(free_list):
                self._arenas[stream, is_large].give_back(address)

    def _find(self, size: int, free_list: FreeList | None, asked: int) -> int:
        """Returns the address of a block: without a free list, one straight from the driver."""
        for is_last_try in False, True:
            if size <= self.gpu.total_memory:
                address = self._allocate(size) if free_list is None else self._cut(size, free_list)
                if address:
                    self.peak_reserved = max(self.peak_reserved, self.reserved)
                    return address
            if not is_last_try:
                self.retries += 1
                gc.collect()  # Tensors in dead reference cycles still hold their memory.
                self.empty_cache()
        self.refusals += 1
        free, total = self.gpu.call("cuMemGetInfo")
        raise OutOfMemoryError(
            f"CUDA out of memory: cannot allocate {asked:,} bytes on cuda:{self.gpu.index} "
            f"({self.gpu.name}); {free:,} of its {total:,} are free, and tensors of this "
            f"process hold {self.allocated:,}"
        )

    def _cut(self, size: int, free_list: FreeList) -> int:
        key = free_list.stream, size > LARGEST_SMALL_BLOCK
        if not key[1] and (address := pop_block(free_list)):
            return address
        with self._lock:
            arena = self._arenas.get(key) or self._arenas.setdefault(key, Arena(self.gpu))
            if not key[1] and (address := arena.take(size)):
                return address
            self._merge_free_lists(*key)
            if address := arena.take(size):
                return address
            self.reserved += arena.grow(size)
            return arena.take(size)

    def _allocate(self, size: int) -> int:
        try:
            address = int(self.gpu.call("cuMemAlloc", size)[0])
        except DriverError as error:
            if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            return 0
        self.reserved += size
        return address


def pop_block(free_list: list[int]) -> int:
    """Returns an address from a list that other threads may be emptying too, or 0."""
    try:
        return free_list.pop() if free_list else 0
    except IndexError:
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

    def append(self, address: int) -> None:
        self.pool.release(address, self.size)


class _Shared:
    """Stands in for a free list, for memory that other streams use too."""

    def __init__(self, pool: Pool, free_list: FreeList) -> None:
        self.pool, self.free_list = pool, free_list
        self.streams: set[tuple[Gpu, int]] = set()

    def append(self, address: int) -> None:
        self.pool.returning.append((address, self))


class Buffer:
    """Bytes on a GPU, which are freed with this object. Kernels that use them finish first."""

    __slots__ = ("address", "free_list", "nbytes", "pool", "size")

    def __init__(self, nbytes: int, on: Gpu | None = None) -> None:
        self.nbytes = nbytes
        pool_of(on or gpu()).fill(self, size_class(nbytes))

    def borrow(self, address: int, nbytes: int, on: Gpu) -> None:
        """Initialises a buffer, in place of `__init__`, on memory that another owner frees."""
        self.address, self.nbytes, self.pool = address, nbytes, pool_of(on)
        self.size = 0  # The bytes that it takes from the pool.
        self.free_list: Any = _Nowhere()

    def note_use(self, on: Gpu, stream: int) -> None:
        """Prevents reuse of the memory until that stream has finished with it too."""
        if type(self.free_list) is FreeList:
            self.free_list = _Shared(self.pool, self.free_list)
        if type(self.free_list) is _Shared:
            self.free_list.streams.add((on, stream))

    def write(self, source: Array, offset: int = 0, owner: object = None) -> None:
        """Uploads a contiguous array. `owner` is that of its storage: see `pinning.upload`."""
        self._refuse_if_recording()
        if source.nbytes:
            pinning.upload(self.pool.gpu, self.address + offset, source, owner)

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
            self.free_list.append(self.address)
        except Exception:
            # The allocation failed, or the process is a fork or is exiting. If the context is
            # broken, the next call reports it.
            return
