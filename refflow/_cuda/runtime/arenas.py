"""Ranges of virtual addresses, which grow by mapping GPU memory and are split into blocks.

All of an arena's memory is one range, so any two free neighbours can merge. Separate calls of
`cuMemAlloc` could not, and each longer batch would leave the blocks of the shorter ones unused.
"""

from __future__ import annotations

from bisect import bisect_left, insort

from refflow._cuda.runtime.driver import DriverError, Gpu

# Holes that `trim` leaves take addresses but no memory, so there are more addresses than memory.
ADDRESSES_PER_BYTE = 2


class Spans:
    """A set of address ranges, in which neighbours merge."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}  # By start.
        self._starts: dict[int, int] = {}  # By end.
        self._by_size: list[tuple[int, int]] = []

    def add(self, start: int, size: int) -> None:
        end = start + size
        if end in self.sizes:
            end += self._remove(end)
        if start in self._starts:
            self._remove(start := self._starts[start])
        self.sizes[start], self._starts[end] = end - start, start
        insort(self._by_size, (end - start, start))

    def take(self, size: int) -> int:
        """Removes `size` bytes from the smallest span that has them. Returns their start, or 0."""
        at = bisect_left(self._by_size, (size, 0))
        if at == len(self._by_size):
            return 0
        start = self._by_size[at][1]
        self.cut(start, start, size)
        return start

    def cut(self, span: int, start: int, size: int) -> None:
        """Removes a range from the span that starts at `span`."""
        end = span + self._remove(span)
        for first, last in (span, start), (start + size, end):
            if first < last:
                self.add(first, last - first)

    def size_before(self, end: int) -> int:
        """Returns the size of the span that ends at `end`, or 0."""
        return end - self._starts.get(end, end)

    def holding(self, start: int, size: int) -> int:
        """Returns the start of the span that contains a range, or 0."""
        return next((at for at, n in self.sizes.items() if at <= start <= at + n - size), 0)

    def _remove(self, start: int) -> int:
        size = self.sizes.pop(start)
        del self._starts[start + size], self._by_size[bisect_left(self._by_size, (size, start))]
        return size


class Arena:
    """Each address is in a block that is taken, or is `free`, or has no memory and is `vacant`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, api = gpu, gpu.api
        self._memory, self._access = api.CUmemAllocationProp(), api.CUmemAccessDesc()
        self._memory.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self._memory.location, self._access.location:
            location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = gpu.index
        least = api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.page = int(gpu.call("cuMemGetAllocationGranularity", self._memory, least)[0])

        self.free, self.vacant = Spans(), Spans()
        self._taken: dict[int, int] = {}  # The size of each block, by its address.
        self._mappings: dict[int, int] = {}  # Likewise.
        size = self._in_pages(ADDRESSES_PER_BYTE * gpu.total_memory)
        self.vacant.add(int(gpu.call("cuMemAddressReserve", size, 0, 0, 0)[0]), size)

    def take(self, size: int) -> int:
        """Returns the address of a block from the free memory, or 0."""
        if address := self.free.take(size):
            self._taken[address] = size
        return address

    def give_back(self, address: int) -> None:
        self.free.add(address, self._taken.pop(address))

    def grow(self, size: int) -> int:
        """Maps the least memory that makes room for a block. Returns how much, or 0 on failure."""
        choices = [
            (more, start)
            for start, room in self.vacant.sizes.items()
            if (more := self._in_pages(size - self.free.size_before(start))) <= room
        ]
        if not choices:
            return 0
        more, start = min(choices)
        try:
            self._map(start, more)
        except DriverError as error:
            if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            return 0
        self._mappings[start] = more
        self.vacant.cut(start, start, more)
        self.free.add(start, more)
        return more

    def _map(self, start: int, size: int) -> None:
        (handle,) = self.gpu.call("cuMemCreate", size, self._memory, 0)
        try:
            self.gpu.call("cuMemMap", start, size, 0, handle, 0)
        finally:
            self.gpu.call("cuMemRelease", handle)  # The mapping keeps the memory alive.
        try:
            self.gpu.call("cuMemSetAccess", start, size, [self._access], 1)
        except DriverError:
            self.gpu.call("cuMemUnmap", start, size)
            raise

    def trim(self) -> int:
        """Gives the driver each mapping that is wholly free, and returns their total size."""
        total = 0
        for start, size in list(self._mappings.items()):
            if span := self.free.holding(start, size):
                if not total:
                    self.gpu.call("cuCtxSynchronize")  # Kernels may still be using free blocks.
                self.gpu.call("cuMemUnmap", start, size)
                self.free.cut(span, start, size)
                self.vacant.add(start, size)
                total += self._mappings.pop(start)
        return total

    def _in_pages(self, size: int) -> int:
        return -(-size // self.page) * self.page
