"""The launch geometry of recent calls, which is worked out in Python and so is worth keeping."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable

from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.call import Call

KernelMaker = Callable[..., Kernel | None]
"""Takes the layouts of a call's results, those of its operands as the primitive takes them, and
its attributes. Returns a kernel for exactly those, or None to decline."""

# What an entry is taken to occupy: its closures and packed arguments, and a layout for each tensor.
_BYTES_PER_KERNEL, _BYTES_PER_TENSOR = 4096, 512


class Memo:
    """Keeps kernels up to `capacity` bytes, and then forgets the oldest."""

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
