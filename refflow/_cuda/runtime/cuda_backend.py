"""The backend object, which allocates on a GPU, and makes and remembers the kernel of each call."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from refflow._cuda.runtime import round_trips
from refflow._cuda.runtime.driver import gpu, thread
from refflow._cuda.runtime.launch import Launcher
from refflow._cuda.runtime.memo import MISSING, KernelMaker, Memo
from refflow._cuda.runtime.residency import changed_by_host, gpu_for, new_tensor
from refflow.core.dispatch.backend import Backend, Kernel, current_backend
from refflow.core.dispatch.call import Call, describe, flatten, hashable
from refflow.core.dispatch.primitive import Primitive
from refflow.core.state import process
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.dtypes import complex32
from refflow.core.tensor.metadata import TensorMeta

Maker = TypeVar("Maker", bound=KernelMaker)


class Cuda(Backend):
    """The CUDA backend. Its `kernels` are functions that make a kernel, whose results are cached.

    A maker sees an operand whose conjugate bit is set only if it has `reads_conjugates`.
    """

    def __init__(self) -> None:
        Backend.__init__(self, "cuda")
        self.exact_rng = os.environ.get("REFFLOW_EXACT_RNG", "0") not in ("", "0")
        self.memo = Memo()

    def implements(self, primitive: Primitive) -> Callable[[Maker], Maker]:
        def register(maker: Maker) -> Maker:
            self.kernels[primitive] = maker
            return maker

        return register

    def start(self) -> None:
        gpu()  # After a fork, no thread has entered one, so this checks the process.

    def allocate(self, meta: TensorMeta) -> Tensor:
        if meta.device is CPU:
            host = current_backend()
            if host.name != self.name:
                return host.allocate(meta)  # This is the result of `x.cpu()`.
        return new_tensor(meta)

    def run(
        self,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
    ) -> bool:
        kernel = self.find(describe(primitive, results, operands, attributes))
        if kernel is None:
            return False
        tensors = tuple(results + flatten(operands))
        if isinstance(kernel, Launcher):
            launcher = kernel
            launcher.run(tensors)
        else:
            kernel(*tensors)
        return True

    def find(self, call: Call) -> Kernel | None:
        if process.determinism is not self.memo.determinism or process.tf32 is not self.memo.tf32:
            self.memo.clear()
        attributes = hashable(call.attributes) if call.attributes else None
        key = (call.primitive, call.results, call.operands, attributes)
        kernel: Kernel | None = self.memo.get(key)
        if kernel is MISSING:
            kernel = self.make(call)
            self.memo.put(key, kernel, len(call.results) + len(flatten(call.operands)))
        return kernel

    def make(self, call: Call) -> Kernel | None:
        maker: KernelMaker | None = self.kernels.get(call.primitive)
        if maker is None:
            return None
        metas = call.results + tuple(flatten(call.operands))
        for at in range(len(metas)):
            meta = metas[at]
            if meta.neg or meta.dtype.is_narrow or meta.dtype is complex32:
                return None
            if meta.conj and (at < len(call.results) or not hasattr(maker, "reads_conjugates")):
                return None
        on = gpu_for(metas)
        if thread.lane.gpu is not on:  # A maker's `gpu()` must be the right one.
            on.enter()
        return maker(*call.results, *call.operands, **call.attributes)

    def fallback(self, call: Call) -> Kernel:
        """Returns a kernel that runs on the host.

        Storages are downloaded, and uploaded when next needed.
        """
        on_host = Backend.fallback(self, call)
        is_counted = call.primitive.effect is None  # Primitives with effects belong on the host.
        dtypes = ", ".join(sorted({meta.dtype.name for meta in call.metas}))
        count = len(call.results)
        written = [*range(count), *(count + position for position in call.mutated)]

        def kernel(*tensors: Tensor) -> None:
            if is_counted:
                round_trips.note(call.primitive.name, dtypes)
            with changed_by_host([tensors[position] for position in written]):
                on_host(*tensors)

        return kernel
