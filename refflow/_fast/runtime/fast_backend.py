"""The backend object, which allocates from the cache and runs the kernels of its table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from refflow._fast.runtime import fallbacks, native, row_blocks
from refflow._fast.runtime.allocator import allocate
from refflow._fast.runtime.message import CKernel
from refflow.core.dispatch.backend import Backend, Kernel
from refflow.core.tensor.base import wrap
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Storage

if TYPE_CHECKING:
    from refflow.core.dispatch.call import Call
    from refflow.core.dispatch.primitive import Primitive
    from refflow.core.tensor import Tensor


class Fast(Backend):
    """The `fast` backend, whose `kernels` are `CKernel`s."""

    def start(self) -> None:
        native.isa()

    @property
    def panel_width(self) -> int:
        return int(native.ffi.cast("int64_t *", native.address_of("panel_width"))[0])

    def allocate(self, meta: TensorMeta) -> Tensor:
        return allocate(meta)

    def allocate_on_host(self, meta: TensorMeta) -> Tensor:
        return allocate(meta)

    def run(
        self,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
    ) -> bool:
        kernel: CKernel | None = self.kernels.get(primitive)
        return kernel is not None and kernel.run(primitive, results, operands, attributes)

    def run_in_blocks(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return row_blocks.run(op, args, kwargs)

    def find(self, call: Call) -> Kernel | None:
        """Returns a kernel for the call, or None if no C kernel accepts it in a dry run.

        The kernel uses `fallback` if C later declines the actual tensors.
        """
        kernel, count, attributes = (
            self.kernels.get(call.primitive),
            len(call.results),
            dict(call.attributes),
        )
        tensors = [stand_in(1, 0, meta) for meta in call.metas]
        operands = tuple(call.group(tensors[count:]))
        if kernel is None or not kernel.run(
            call.primitive, tensors[:count], operands, attributes, True
        ):
            return None

        def run(*given: Tensor) -> None:
            operands = tuple(call.group(given[count:]))
            if not kernel.run(call.primitive, list(given[:count]), operands, attributes):
                self.fallback(call)(*given)

        return run

    def fallback(self, call: Call) -> Kernel:
        return fallbacks.find(self, call) or Backend.fallback(self, call)


def stand_in(base: int, offset: int, meta: TensorMeta) -> Tensor:
    """Returns a tensor with a placeholder address, for encoding a message without its data."""
    return wrap(Storage(offset + meta.nbytes, None, base), offset, meta)
