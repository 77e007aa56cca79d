"""A cache of recent calls' kernels, whose launch geometry is slow to work out in Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable

from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.call import Call

KernelMaker = Callable[..., Kernel | None]
"""Takes the metadata of a call's results and operands, and its attributes. Returns a kernel for
exactly those, or None to decline.
"""

# The estimated size of an entry: its closures and packed arguments, and each tensor's metadata.
_BYTES_PER_KERNEL, _BYTES_PER_TENSOR = 4096, 512


class Memo:
    """Keeps kernels up to `capacity` bytes, and then drops the older half."""

    def __init__(self) -> None:
        self.capacity = int(os.environ.get("REFFLOW_CUDA_MEMO_BYTES", 64 << 20))
        self.nbytes = 0
        self._entries: dict[Hashable, tuple[Kernel | None, int]] = {}

    def get(
        self, key: Hashable, call: Call, make: Callable[[Call], Kernel | None]
    ) -> Kernel | None:
        if (entry := self._entries.get(key)) is not None:
            return entry[0]
        kernel, size = make(call), _BYTES_PER_KERNEL + _BYTES_PER_TENSOR * len(call.metas)
        if self.nbytes + size > self.capacity:
            entries = list(self._entries.items())
            self._entries = dict(entries[(len(entries) + 1) // 2 :])
            self.nbytes = sum(size for _, size in self._entries.values())
        if self.nbytes + size <= self.capacity:
            self._entries[key] = kernel, size
            self.nbytes += size
        return kernel

    def clear(self) -> None:
        self._entries, self.nbytes = {}, 0
