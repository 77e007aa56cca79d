"""A caching allocator, because fresh memory costs a page fault every 4 KiB.

Sizes are rounded up to a size class. When a storage dies, its block goes on the free list of its
class, and the block freed last is reused first. There are no locks, because `__del__` may run
inside any of this code. Each list operation is atomic, which is enough.

A background thread returns idle memory. Once a huge block (at least `HUGE_PAGE` bytes) has been
idle for a second, the system may take its pages when it is short of memory. A large block (over
`LARGEST_SMALL_BLOCK` bytes) is freed after ten idle seconds.
"""

from __future__ import annotations

import _thread
import mmap
import os
import time
from contextlib import suppress

import numpy as np

from refflow._fast.runtime.native import lib
from refflow.core.tensor import Tensor
from refflow.core.tensor.base import wrap
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Storage, address_of, host_caches, out_of_memory

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
LARGEST_SMALL_BLOCK = 16 << 10
SMALL_BLOCKS_KEPT = 128  # For each size class.
# The limit on cached bytes, for all large size classes together.
LARGE_BYTES_KEPT = min(4 << 30, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8)
IDLE_SECONDS_KEPT = 10
_BEYOND_ANY_MEMORY = 1 << 60

_free_lists: dict[int, list[Block]] = {}  # Keyed by size class.
_large_bytes = 0  # The total size of the large blocks on the free lists.
_watched_process = 0  # The process that runs the background thread. A forked child has none.


class Block:
    """A block of memory of one size class."""

    __slots__ = ("address", "bytes", "free_list", "idle_seconds", "pages", "size")

    def __init__(self, size: int) -> None:
        self.pages, self.idle_seconds = None, 0
        if size < HUGE_PAGE:
            alignment, memory = ALIGNMENT, np.empty(size + ALIGNMENT, np.uint8)
        else:
            self.pages = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            self.advise("MADV_HUGEPAGE")
            alignment, memory = HUGE_PAGE, np.frombuffer(self.pages, np.uint8)
        start = address_of(memory)
        skipped = -start % alignment
        self.bytes, self.address, self.size = (
            memory[skipped : skipped + size],
            start + skipped,
            size,
        )
        self.free_list = _free_lists.setdefault(size, [])

    def advise(self, advice: str) -> None:
        """Calls `madvise` on a huge block, if the system supports this advice."""
        if self.pages is not None and hasattr(mmap, advice):
            with suppress(OSError):
                self.pages.madvise(getattr(mmap, advice))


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
            # Otherwise sizes that are no longer requested would fill the cache forever.
            empty_cache()
        _large_bytes += size
        block.idle_seconds = 0
        block.free_list.append(block)


def size_class(nbytes: int) -> int:
    """Rounds a size up to its size class.

    With four classes per doubling, less than a fifth of a large block is wasted.
    """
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
    """Returns an uninitialised tensor."""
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
        # Refill with several blocks, since Python resizes a list each time it empties.
        if nbytes <= LARGEST_SMALL_BLOCK:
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
    """Returns every unused block to the system."""
    global _large_bytes
    _large_bytes = 0
    for blocks in list(_free_lists.values()):
        blocks.clear()
    lib.free_kept_blocks()


def age_blocks() -> None:
    """Counts one more idle second for each unused large block, and frees the oldest."""
    global _large_bytes
    for size, blocks in list(_free_lists.items()):
        for block in blocks.copy() if size > LARGEST_SMALL_BLOCK else []:
            block.idle_seconds += 1
            is_expired = block.idle_seconds > IDLE_SECONDS_KEPT
            if is_expired or block.idle_seconds == 2:
                try:
                    blocks.remove(block)  # Now no other thread can take it.
                except ValueError:
                    continue
                if is_expired:
                    _large_bytes -= size
                    lib.free_kept_blocks()
                else:
                    block.advise("MADV_FREE")
                    blocks.insert(0, block)


def _watch_idle_blocks() -> None:
    while True:
        time.sleep(1)
        age_blocks()


def _new_block(nbytes: int) -> Block:
    global _watched_process
    if nbytes >= HUGE_PAGE and _watched_process != os.getpid():
        _watched_process = os.getpid()
        # Unlike `threading`, this takes no lock, and nothing waits for the thread at exit.
        with suppress(RuntimeError):  # The system may refuse a thread.
            _thread.start_new_thread(_watch_idle_blocks, ())
    for _ in range(2):
        try:
            return Block(size_class(nbytes))
        except (MemoryError, OSError, OverflowError):
            empty_cache()
    raise out_of_memory(nbytes) from None


host_caches.append(empty_cache)
