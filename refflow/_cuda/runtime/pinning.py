"""Page-locked host memory, and uploads that do not wait for the GPU.

A copy from ordinary memory may wait for all earlier kernels. So the bytes are first copied to a
page-locked block, from which the GPU fetches them when the stream reaches that point. Bytes that
are in such a block already stay there, if the program has promised with `non_blocking=True` to
leave them unchanged until then.
"""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict, deque

import numpy as np

from refflow._cuda.runtime.driver import DriverError, Gpu, gpu
from refflow._cuda.runtime.ordering import DriverEvent
from refflow.core.tensor.storage import Array, OutOfMemoryError, PinnedRegion, Storage, storage_over

SMALLEST_BLOCK = 4096
LARGEST_STAGED = 64 << 20  # Above this size, waiting costs less than copying twice.
MOST_IN_FLIGHT = 256 << 20  # In bytes.
_PORTABLE = 1  # The memory is usable from every GPU.

# Locking pages takes far longer than copying them, so blocks are kept by size and reused.
_free_blocks: dict[int, list[int]] = defaultdict(list)


class _Block(PinnedRegion):
    _free_list: list[int] | None = None

    def __init__(self, on: Gpu, nbytes: int) -> None:
        self.size = max(SMALLEST_BLOCK, 1 << (nbytes - 1).bit_length())
        try:
            address = _free_blocks[self.size].pop()
        except IndexError:
            address = _lock_pages(on, self.size)
        super().__init__(address, nbytes)
        self._free_list = _free_blocks[self.size]

    def __del__(self) -> None:
        if self._free_list is not None:
            self._free_list.append(self.address)


def _lock_pages(on: Gpu, size: int) -> int:
    for _ in range(2):
        try:
            return int(on.call("cuMemHostAlloc", size, _PORTABLE)[0])
        except DriverError as error:
            if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
        empty_cache(on)
    raise OutOfMemoryError(f"cannot allocate {size:,} bytes of page-locked host memory")


def empty_cache(on: Gpu) -> None:
    for free_list in list(_free_blocks.values()):
        while free_list:
            on.call("cuMemFreeHost", free_list.pop())


def pinned_storage(nbytes: int) -> Storage:
    return storage_over(np.asarray(_Block(gpu(), nbytes)))


class _InFlight:
    """The blocks that the GPU has yet to fetch, oldest first."""

    def __init__(self) -> None:
        self._blocks: deque[tuple[_Block, DriverEvent, int]] = deque()
        self._bytes = 0  # Only staged blocks count, because the program chose to have the others.
        self._lock = threading.Lock()

    def add(self, block: _Block, fetched: DriverEvent, is_staged: bool = True) -> None:
        with self._lock:
            self._blocks.append((block, fetched, block.size * is_staged))
            self._bytes += block.size * is_staged
            while self._blocks:
                marker = self._blocks[0][1]
                if self._bytes > MOST_IN_FLIGHT:
                    marker.wait()
                elif marker is fetched or not marker.is_reached():
                    break
                self._bytes -= self._blocks.popleft()[2]


_in_flight = _InFlight()


def upload(on: Gpu, address: int, source: Array, owner: object = None) -> None:
    """Uploads an array. The caller may change it at once, unless `owner` allows a late read."""
    size, stream = source.nbytes, on.stream
    if isinstance(owner, _Block) and owner.allows_late_read:
        on.call("cuMemcpyHtoDAsync", address, source.ctypes.data, size, stream)
        _in_flight.add(owner, DriverEvent(on).record(stream), is_staged=False)
        return
    if size > LARGEST_STAGED:
        on.call("cuMemcpyHtoDAsync", address, source.ctypes.data, size, stream)
        on.call("cuStreamSynchronize", stream)
        return
    block = _Block(on, size)
    ctypes.memmove(block.address, source.ctypes.data, size)
    on.call("cuMemcpyHtoDAsync", address, block.address, size, stream)
    _in_flight.add(block, DriverEvent(on).record(stream))
