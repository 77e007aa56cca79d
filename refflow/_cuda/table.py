"""The backend's table of kernels, and the two ways to add one in a line."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from refflow._cuda import residency, round_trips
from refflow._cuda.driver import check_device, gpu
from refflow._cuda.pointwise import Pointwise
from refflow._cuda.reduction import Reduction
from refflow.core.backend import Backend, Kernel, current_backend
from refflow.core.devices import CPU
from refflow.core.layout import Layout
from refflow.core.primitive import Call, Kind, Primitive
from refflow.core.tensor import Tensor


class Cuda(Backend):
    keeps_constants = True
    exact_rng = False

    def start(self) -> None:
        gpu().enter()

    def allocator(self, layout: Layout) -> Callable[[], Tensor]:
        if layout.device is not CPU:
            check_device(layout.device)
        elif (host := current_backend()).name != self.name:  # for the result of `x.cpu()`
            return host.allocator(layout)
        return partial(residency.new_tensor, layout)

    def fallback(self, call: Call) -> Kernel:
        """The body runs on the host. Storages come when it looks, and return when next needed."""
        on_host = super().fallback(call)
        if call.primitive.kind is Kind.DRAWS:  # these are meant to come from the host's generator
            return on_host
        dtypes = ", ".join(sorted({layout.dtype.name for layout in call.layouts}))

        def kernel(*tensors: Tensor) -> None:
            round_trips.note(call.primitive.name, dtypes)
            on_host(*tensors)

        return kernel


backend = Cuda("cuda")


def pointwise(primitive: Primitive, formula: str, divides: bool = False) -> None:
    """`formula` is a C expression in the names of the primitive's operands."""
    backend.implements(primitive)(Pointwise(primitive.name, primitive.operands, formula, divides))


def reduction(primitive: Primitive, combine: str, start: str, **others: str) -> None:
    """`Reduction` says what each C expression means."""
    backend.implements(primitive)(Reduction(primitive.name, combine, start, **others))
