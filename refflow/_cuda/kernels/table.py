"""The CUDA backend, with its table of kernels and two helpers that register a formula."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import TypeVar

from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow._cuda.kernels.templates.reduction import Reduction
from refflow._cuda.runtime import residency, round_trips
from refflow._cuda.runtime.driver import check_process, gpu
from refflow._cuda.runtime.memo import KernelMaker, Memo
from refflow.core.dispatch.backend import Backend, Kernel, current_backend
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive
from refflow.core.state import process
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import CPU, current_gpu
from refflow.core.tensor.metadata import TensorMeta

Maker = TypeVar("Maker", bound=KernelMaker)


class Cuda(Backend):
    """The CUDA backend.

    Its `kernels` are functions that make a kernel, whose results are cached.
    """

    def __init__(self) -> None:
        super().__init__("cuda")
        self.exact_rng = os.environ.get("REFFLOW_EXACT_RNG", "0") not in ("", "0")
        self.memo = Memo()

    def implements(self, primitive: Primitive) -> Callable[[Maker], Maker]:
        def register(maker: Maker) -> Maker:
            self.kernels[primitive] = maker
            return maker

        return register

    def start(self) -> None:
        check_process()
        gpu()

    def allocate(self, meta: TensorMeta) -> Tensor:
        if meta.device is CPU and (host := current_backend()).name != self.name:
            return host.allocate(meta)  # This is the result of `x.cpu()`.
        return residency.new_tensor(meta)

    def find(self, call: Call) -> Kernel | None:
        return self.memo.get((call.key(), current_gpu(), process.determinism), call, self._make)

    def _make(self, call: Call) -> Kernel | None:
        maker: KernelMaker | None = self.kernels.get(call.primitive)
        if maker is None or any(x.conj or x.neg or x.dtype.is_narrow for x in call.metas):
            return None
        residency.gpu_for(call.metas).enter()  # A maker's `gpu()` must be the right one.
        return maker(*call.results, *call.operands, **call.attributes)

    def fallback(self, call: Call) -> Kernel:
        """Returns a kernel that runs on the host.

        Storages are downloaded, and uploaded when next needed.
        """
        on_host = super().fallback(call)
        is_counted = call.primitive.effect is None  # Primitives with effects belong on the host.
        dtypes = ", ".join(sorted({meta.dtype.name for meta in call.metas}))
        count = len(call.results)
        written = [*range(count), *(count + position for position in call.mutated)]

        def kernel(*tensors: Tensor) -> None:
            if is_counted:
                round_trips.note(call.primitive.name, dtypes)
            with residency.changed_by_host([tensors[position] for position in written]):
                on_host(*tensors)

        return kernel


backend = Cuda()


def pointwise(primitive: Primitive, formula: str, divides: bool = False) -> None:
    """Registers a pointwise kernel.

    `formula` is a C++ expression in the primitive's operand names.
    """
    backend.implements(primitive)(Pointwise(primitive.name, primitive.operands, formula, divides))
    # These names exist only in a kernel of its own, not in a chain.
    if not divides and not re.search(r"\b(index|RESULT)\b", formula):
        backend.links[primitive] = formula


def reduction(primitive: Primitive, combine: str, start: str, **others: str) -> None:
    """Registers a reduction. `Reduction` says what each C++ expression means."""
    backend.implements(primitive)(Reduction(primitive.name, combine, start, **others))
