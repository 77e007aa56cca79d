"""Kernels from `cuda_src/optimizers.cu`, which steps many parameters in one launch."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import copier
from refflow._cuda.runtime.launch import addresses, launcher, scratch
from refflow._cuda.runtime.source import BLOCK_THREADS, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops import optimizer_steps

CAPACITY = 64  # With this many parameters, the arguments fit in 4 KiB.
CHUNK = 8 * BLOCK_THREADS
GRADS = 1  # The position of the only list that is not written.


class Step:
    """An optimizer's kernel.

    `lists` are the parameters, their gradients, and each kind of buffer, which is empty if it is
    switched off.
    """

    def __init__(
        self,
        name: str,
        result: TensorMeta,
        numbers: TensorMeta,
        *lists: Sequence[TensorMeta],
        nesterov: bool = False,
    ) -> None:
        parameters, present = lists[0], [at for at, each in enumerate(lists) if each]
        count = len(parameters)
        definitions = {
            "STEP": name,
            "ELEMENT": result.dtype.name,
            "BUFFERS": len(lists) - 2,
            "CAPACITY": CAPACITY,
            "CHUNK": CHUNK,
        }
        self.source = instantiate("optimizers.cu", name, definitions)
        self.metas = [result, numbers]
        flat = [meta for each in lists for meta in each]
        self.written = [at for at in range(len(flat)) if at // count != GRADS]

        # Any tensor that is not laid out like the others is copied to a temporary that is.
        alike = [x if x.is_dense else dense(x.shape, x.dtype, x.device) for x in parameters]
        self.staged = [
            (at, scratch(wanted), copier(wanted, x), at // count != GRADS and copier(x, wanted))
            for at, (x, wanted) in enumerate(zip(flat, alike * len(present), strict=True))
            if loops.steps(x) != loops.steps(wanted)
        ]

        # For each launch: its argument words, and where each list's addresses go and come from.
        width = 2 + len(lists)
        self.format = struct.Struct(f"{2 + CAPACITY * width}Q")
        self.launches = []
        for first in range(0, count, CAPACITY):
            sizes = [x.numel for x in parameters[first : first + CAPACITY]]
            *starts, blocks = accumulate((pieces(size, CHUNK) for size in sizes), initial=0)
            words = [len(sizes), int(nesterov), *[0] * (CAPACITY * width)]
            fields = [slice(2 + at, 2 + len(sizes) * width, width) for at in range(width)]
            words[fields[0]], words[fields[1]] = starts, sizes
            routes = [
                (fields[2 + at], slice(n * count + first, n * count + first + len(sizes)))
                for n, at in enumerate(present)
            ]
            self.launches.append((max(blocks, 1), words, routes))

    def __call__(self, result: Tensor, numbers: Tensor, *given: Tensor) -> None:
        tensors = list(given)
        for at, new, copy_in, _ in self.staged:
            tensors[at] = new()
            copy_in(tensors[at], given[at])
        with addresses(tensors, written=self.written) as found:
            for blocks, blank, routes in self.launches:
                words = blank.copy()
                for field, span in routes:
                    words[field] = found[span]
                table = self.format.pack(*words)
                launcher(self.source, (blocks,), (BLOCK_THREADS,), self.metas, constants=table)(
                    result, numbers
                )
        for at, _, _, copy_back in self.staged:
            if copy_back:
                copy_back(given[at], tensors[at])


def _step(
    name: str,
    result: TensorMeta,
    numbers: TensorMeta,
    *lists: Sequence[TensorMeta],
    nesterov: bool = False,
) -> Kernel | None:
    if {x.dtype for each in lists for x in each} != {
        result.dtype
    } or not result.dtype.is_floating_point:
        return None
    return Step(name, result, numbers, *lists, nesterov=nesterov) if numbers.is_contiguous else None


for _each in vars(optimizer_steps).values():
    if isinstance(_each, Primitive):
        backend.implements(_each)(partial(_step, _each.name))
