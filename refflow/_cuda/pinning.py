"""Page-locked host memory, which the GPU copies from directly."""

from __future__ import annotations

import numpy as np

from refflow._cuda.driver import gpu
from refflow.core.storage import PinnedRegion, Storage, storage_over

SMALLEST_BLOCK = 4096

# Locking pages takes far longer than copying them, so blocks are kept, by size, and used again.
_free_blocks: dict[int, list[int]] = {}


class _Block(PinnedRegion):
    def __init__(self, address: int, nbytes: int, free_list: list[int]) -> None:
        super().__init__(address, nbytes)
        self._free_list = free_list

    def __del__(self) -> None:
        self._free_list.append(self.address)


def pinned_storage(nbytes: int) -> Storage:
    size = max(SMALLEST_BLOCK, 1 << (nbytes - 1).bit_length())
    free_list = _free_blocks.setdefault(size, [])
    try:
        address = free_list.pop()
    except IndexError:
        address = int(gpu().call("cuMemAllocHost", size)[0])
    return storage_over(np.asarray(_Block(address, nbytes, free_list)))
