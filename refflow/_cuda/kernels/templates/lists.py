"""Launches that go through lists of tensors, with the table of `cuda_src/common/lists.cuh`."""

from __future__ import annotations

import struct
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

from refflow._cuda.kernels.templates import loops
from refflow._cuda.runtime.launch import Launcher, addresses
from refflow._cuda.runtime.source import BLOCK_THREADS, PACK_BYTES, instantiate, pieces
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta

# The driver copies the whole table at each launch, and takes no more than 32 KiB.
SMALL_CAPACITY, LARGE_CAPACITY = 32, 512
CHUNK = 32 * BLOCK_THREADS


class Lists:
    """A kernel for lists whose tensors are dense and laid out like those of the first.

    A list may be empty, which switches it off. `written` has the positions of those that change.
    """

    def __init__(
        self,
        template: str,
        name: str,
        definitions: Mapping[str, object],
        lists: Sequence[Sequence[TensorMeta]],
        written: Collection[int],
    ) -> None:
        first, present = lists[0], [at for at, each in enumerate(lists) if each]
        count, width = len(first), 2 + len(lists)
        capacity = SMALL_CAPACITY if count <= SMALL_CAPACITY else LARGE_CAPACITY
        is_large = max(x.numel for x in first) >= loops.LEAST_PACKED
        shared = {"ELEMENT": first[0].dtype.name, "LISTS": len(lists), "CAPACITY": capacity}
        shared |= {"CHUNK": CHUNK, "LANES": PACK_BYTES // first[0].itemsize if is_large else 1}
        self.source = instantiate(template, name, {**shared, **definitions})
        self.written = [at for at in range(count * len(present)) if present[at // count] in written]

        # For each launch: its table, and where each list's addresses go and come from.
        self.launches, self.blocks = [], 0
        for start in range(0, count, capacity):
            sizes = [x.numel for x in first[start : start + capacity]]
            *starts, blocks = accumulate((pieces(size, CHUNK) for size in sizes), initial=0)
            words = [len(sizes), self.blocks, *[0] * (len(sizes) * width)]
            fields = [slice(2 + at, None, width) for at in range(width)]
            words[fields[0]], words[fields[1]] = starts, sizes
            routes = [
                (fields[2 + at], slice(n * count + start, n * count + start + len(sizes)))
                for n, at in enumerate(present)
            ]
            table = struct.Struct(f"{len(words)}Q{8 * (capacity - len(sizes)) * width}x")
            self.launches.append((max(blocks, 1), table, words, routes))
            self.blocks += max(blocks, 1)

    def run(self, head: Sequence[Tensor], tensors: Sequence[Tensor], tail: bytes = b"") -> None:
        """`head` is a result and any operands before the table, and `tail` what follows that."""
        metas = [x._desc for x in head]
        with addresses(tensors, written=self.written) as found:
            for blocks, table, blank, routes in self.launches:
                words = blank.copy()
                for field, span in routes:
                    words[field] = found[span]
                constants = table.pack(*words) + tail
                Launcher(self.source, (blocks,), (BLOCK_THREADS,), metas, constants=constants)(
                    *head
                )
