"""A cache of recent calls' kernels, whose launch geometry is slow to work out in Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import Any

from refflow.core.dispatch.backend import Kernel
from refflow.core.state import process

KernelMaker = Callable[..., Kernel | None]
"""Takes the metadata of a call's results and operands, and its attributes. Returns a kernel for
exactly those, or None to decline.
"""

# The estimated size of an entry: its closures and packed arguments, and each tensor's metadata.
_BYTES_PER_KERNEL, _BYTES_PER_TENSOR = 4096, 512
MISSING: Any = object()


class Memo:
    """Keeps kernels up to `capacity` bytes, in two generations, of which the older is dropped.

    They hold for the settings that the process had at the last `clear`.
    """

    def __init__(self) -> None:
        self.capacity = int(os.environ.get("REFFLOW_CUDA_MEMO_BYTES", 64 << 20))
        self.clear()

    def clear(self) -> None:
        self.determinism, self.tf32 = process.determinism, process.tf32
        self._newer: dict[Hashable, Kernel | None] = {}
        self._older: dict[Hashable, Kernel | None] = {}
        self.nbytes = self._newer_bytes = 0

    def get(self, key: Hashable) -> Any:
        """Returns a kernel, None for a call that has none, or `MISSING`."""
        found = self._newer.get(key, MISSING)
        return self._older.get(key, MISSING) if found is MISSING and self._older else found

    def put(self, key: Hashable, kernel: Kernel | None, tensors: int) -> None:
        size = _BYTES_PER_KERNEL + _BYTES_PER_TENSOR * tensors
        if 2 * size > self.capacity:
            return
        if 2 * (self._newer_bytes + size) > self.capacity:
            self._older, self._newer = self._newer, {}
            self.nbytes, self._newer_bytes = self._newer_bytes, 0
        self._newer[key] = kernel
        self.nbytes += size
        self._newer_bytes += size
