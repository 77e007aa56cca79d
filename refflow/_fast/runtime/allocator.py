"""A caching allocator. Fresh memory costs a page fault every 4 KiB; a reused block is still warm.

Sizes are rounded up to a class. A storage that dies puts its block on its class's list, and the
block freed last is the first to be taken again. There are no locks, as `__del__` may run inside any
of this code: each list operation is atomic, and that is enough.
"""

from __future__ import annotations

import mmap
import os
from contextlib import suppress

import numpy as np

from refflow._fast.runtime.native import lib
from refflow.core.tensor import Tensor
from refflow.core.tensor.base import wrap
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Storage, address_of, out_of_memory

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
LARGEST_SMALL_BLOCK = 16 << 10
SMALL_BLOCKS_KEPT = 128  # of each class
LARGE_BYTES_KEPT = min(4 << 30, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8)  # in all
_BEYOND_ANY_MEMORY = 1 << 60

_free_lists: dict[int, list[Block]] = {}  # by size class
_large_bytes = 0  # on the free lists


class Block:
    """Memory of one size class."""

    __slots__ = ("address", "bytes", "free_list", "size")

    def __init__(self, size: int) -> None:
        if size < HUGE_PAGE:
            alignment, memory = ALIGNMENT, np.empty(size + ALIGNMENT, np.uint8)
        else:
            pages = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(OSError):  # the system may have no huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
            alignment, memory = HUGE_PAGE, np.frombuffer(pages, np.uint8)
        start = address_of(memory)
        skipped = -start % alignment
        self.bytes, self.address, self.size = (
            memory[skipped : skipped + size],
            start + skipped,
            size,
        )
        self.free_list = _free_lists.setdefault(size, [])


class CachedStorage(Storage):
    __slots__ = ("block",)
    block: Block | None

    def leave_host(self) -> None:
        self.bytes, self.address, self.block = None, 0, None

    def __del__(self) -> None:
        if self.block is not None and _free_lists is not None:  # At exit, globals become None.
            _give_back(self.block)


def _give_back(block: Block) -> None:
    global _large_bytes
    size = block.size
    if size <= LARGEST_SMALL_BLOCK:
        if len(block.free_list) < SMALL_BLOCKS_KEPT:
            block.free_list.append(block)
    elif size <= LARGE_BYTES_KEPT:
        if _large_bytes + size > LARGE_BYTES_KEPT:
            empty_cache()  # so that sizes which are no longer asked for do not fill it for good
        _large_bytes += size
        block.free_list.append(block)


def size_class(nbytes: int) -> int:
    """Four classes to each doubling, so that less than a fifth of a large block goes unused."""
    step = ALIGNMENT
    while nbytes >> 3 >= step:
        step *= 2
    return max(step, (nbytes + step - 1) // step * step)


# The free list for each small size, in steps of the alignment.
_small_lists = [
    _free_lists.setdefault(size_class(nbytes), [])
    for nbytes in range(0, LARGEST_SMALL_BLOCK + 1, ALIGNMENT)
]


def allocate(meta: TensorMeta) -> Tensor:
    """An uninitialised tensor."""
    global _large_bytes
    nbytes = meta.nbytes
    if nbytes <= LARGEST_SMALL_BLOCK:
        free_list = _small_lists[(nbytes + ALIGNMENT - 1) // ALIGNMENT]
    else:
        free_list = _free_lists.setdefault(size_class(min(nbytes, _BEYOND_ANY_MEMORY)), [])
    try:
        block = free_list.pop()
    except IndexError:
        block = _new_block(nbytes)
        if nbytes <= LARGEST_SMALL_BLOCK:  # A list that never empties is not resized.
            free_list.extend([_new_block(nbytes) for _ in range(7)])
    else:
        if nbytes > LARGEST_SMALL_BLOCK:
            _large_bytes -= block.size
    storage = CachedStorage.__new__(CachedStorage)
    storage.block = block
    storage.initialize(nbytes, block.bytes, block.address)
    return wrap(storage, 0, meta)


def cached_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in list(_free_lists.items()))


def empty_cache() -> None:
    """Gives every unused block back to the system."""
    global _large_bytes
    _large_bytes = 0
    for blocks in list(_free_lists.values()):
        blocks.clear()
    lib.free_kept_blocks()


def _new_block(nbytes: int) -> Block:
    for _ in range(2):
        try:
            return Block(size_class(nbytes))
        except (MemoryError, OSError, OverflowError):
            empty_cache()
    raise out_of_memory(nbytes) from None
