"""A caching allocator. Fresh memory costs a page fault every 4 KiB; a reused block is still warm.

Sizes are rounded up to a class. A storage that dies puts its block on its class's list, and the
block freed last is the first to be taken again. There are no locks, as `__del__` may run inside any
of this code: each list operation is atomic, and that is enough.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from refflow._fast.native import transcription
from refflow.core.layout import Layout
from refflow.core.storage import Array, Counter, Storage, out_of_memory
from refflow.core.tensor import Tensor

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
LARGEST_SMALL_BLOCK = 16 << 10
SMALL_BLOCKS_KEPT = 128  # of each class
LARGE_BYTES_KEPT = min(4 << 30, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8)  # in all

Block = tuple[Array, int]
"""Some bytes and their address."""

_free_lists: dict[int, list[Block]] = {}
_large_bytes = 0  # on the free lists


class _SmallStorage(Storage):
    __slots__ = ("block", "free_list")
    block: Block
    free_list: list[Block]

    def __del__(self, kept: int = SMALL_BLOCKS_KEPT) -> None:
        free_list = self.free_list
        if len(free_list) < kept:
            free_list.append(self.block)


class _LargeStorage(Storage):
    __slots__ = ("block", "free_list")
    block: Block | None
    free_list: list[Block]

    def leave_host(self) -> None:
        super().leave_host()
        self.block = None

    def __del__(self) -> None:
        global _large_bytes
        if self.block is None or (size := len(self.block[0])) > LARGE_BYTES_KEPT:
            return
        if _large_bytes + size > LARGE_BYTES_KEPT:
            empty_cache()  # so that sizes which are no longer asked for do not fill it for good
        _large_bytes += size
        self.free_list.append(self.block)


def size_class(nbytes: int) -> int:
    """Four classes to each doubling, so that less than a fifth of a large block goes unused."""
    step = max(ALIGNMENT, (1 << nbytes.bit_length()) >> 3)
    return max(step, -(-nbytes // step) * step)


def allocator(layout: Layout) -> Callable[[], Tensor]:
    """A function that makes uninitialised tensors. It does `wrap(Storage(...))` in one frame."""
    if transcription.allocate:
        return partial(transcription.allocate, layout)
    nbytes, new = layout.nbytes, object.__new__
    size = size_class(nbytes)
    free_list = _free_lists.setdefault(size, [])
    is_small = size <= LARGEST_SMALL_BLOCK
    kind: type[Any] = _SmallStorage if is_small else _LargeStorage

    def take_large() -> Block:
        global _large_bytes
        block = free_list.pop()
        _large_bytes -= size
        return block

    take = free_list.pop if is_small else take_large

    def allocate() -> Tensor:
        try:
            block = take()
        except IndexError:
            block = _new_block(size, nbytes)
        storage = new(kind)
        storage.block = block
        storage.free_list = free_list
        storage.bytes, storage.address = block
        storage.nbytes = nbytes
        storage.remote = None
        storage.writes = storage.loans = 0
        storage.tracked = storage.read_only = False
        tensor = new(Tensor)
        tensor._storage, tensor._counter = storage, Counter()
        tensor._offset = 0
        tensor._layout = layout
        tensor._edge = tensor._base = None
        return tensor

    return allocate


def cached_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in list(_free_lists.items()))


def empty_cache() -> None:
    """Gives every unused block back to the system."""
    global _large_bytes
    _large_bytes = 0
    for blocks in list(_free_lists.values()):
        blocks.clear()


def _new_block(size: int, asked: int) -> Block:
    for _ in range(2):
        try:
            return _map_block(size)
        except (MemoryError, OSError, OverflowError):
            empty_cache()
    raise out_of_memory(asked) from None


def _map_block(size: int) -> Block:
    if size < HUGE_PAGE:
        alignment, memory = ALIGNMENT, np.empty(size + ALIGNMENT, np.uint8)
    else:
        pages = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # the system may have no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        alignment, memory = HUGE_PAGE, np.frombuffer(pages, np.uint8)
    address = memory.ctypes.data
    skipped = -address % alignment
    return memory[skipped : skipped + size], address + skipped
