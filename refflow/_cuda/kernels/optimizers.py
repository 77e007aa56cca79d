"""Kernels from `cuda_src/optimizers.cu`, which steps many parameters in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import copier
from refflow._cuda.kernels.templates.lists import Lists
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops import optimizer_steps

GRADS = 1  # The position of the only list that is not written.


class Step:
    """An optimizer's kernel.

    `lists` are the parameters, their gradients, and each kind of buffer, which is empty if it is
    switched off.
    """

    def __init__(self, name: str, lists: Sequence[Sequence[TensorMeta]], nesterov: bool) -> None:
        parameters, flat = lists[0], [meta for each in lists for meta in each]
        count, written = len(parameters), set(range(len(lists))) - {GRADS}
        self.lists = Lists("optimizers.cu", name, {"STEP": name}, lists, written)
        self.flags = loops.words(nesterov)

        # Any tensor that is not laid out like the others is copied to a temporary that is.
        alike = [x if x.is_dense else dense(x.shape, x.dtype, x.device) for x in parameters]
        self.staged = [
            (at, scratch(wanted), copier(wanted, x), at // count != GRADS and copier(x, wanted))
            for at, (x, wanted) in enumerate(zip(flat, alike * (len(flat) // count), strict=True))
            if loops.steps(x) != loops.steps(wanted)
        ]

    def __call__(self, result: Tensor, numbers: Tensor, *given: Tensor) -> None:
        tensors = list(given)
        for at, new, copy_in, _ in self.staged:
            tensors[at] = new()
            copy_in(tensors[at], given[at])
        self.lists.run([result, numbers], tensors, self.flags)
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
    return Step(name, lists, nesterov) if numbers.is_contiguous else None


for _each in vars(optimizer_steps).values():
    if isinstance(_each, Primitive):
        backend.implements(_each)(partial(_step, _each.name))
