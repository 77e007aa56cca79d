"""One of refflow's own backends as a target."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.core.dispatch.backend import Backend, Kernel, using
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import from_array
from refflow.oracle.case import Case, Input, carrier
from refflow.oracle.outcome import Outcome
from refflow.oracle.targets.module import ModuleTarget


class BackendTarget(ModuleTarget):
    """Creates inputs and reads results without ops, so that only the case's call runs kernels.

    Random numbers come from the CPU generator, because the reference cannot reproduce the dropout
    masks that a GPU draws.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__("refflow")
        self.backend = backend
        self.imports += ("", f'refflow.set_backend("{backend.name}")')

    def contiguous(self, input: Input) -> Tensor:
        return from_array(arrays.cast(input.base, dtypes.BY_NAME[input.dtype]))

    def read(self, tensor: Any) -> Array:
        return np.array(arrays.read(tensor, dtypes.BY_NAME[carrier(tensor.dtype.name)]))

    def run(self, case: Case, strict: bool = False) -> Outcome:
        with using(self.backend, exact_rng=True):
            return super().run(case, strict)


class KernelTarget(BackendTarget):
    """Also records which kernels ran, since a call that falls back to the reference tests none."""

    def run(self, case: Case, strict: bool = False) -> Outcome:
        ran: set[str] = set()
        with using(_Recording(self.backend, ran), exact_rng=True):
            outcome = ModuleTarget.run(self, case, strict)
        outcome.kernels = frozenset(ran)
        return outcome


class _Recording(Backend):
    """Wraps a backend, and records the primitives that its own kernels computed."""

    def __init__(self, backend: Backend, ran: set[str]) -> None:
        super().__init__(backend.name)
        self.kernels, self._backend, self._ran = backend.kernels, backend, ran

    def allocate(self, meta: TensorMeta) -> Tensor:
        return self._backend.allocate(meta)

    def find(self, call: Call) -> Kernel | None:
        return self._backend.find(call)

    def fallback(self, call: Call) -> Kernel:
        return self._backend.fallback(call)

    def run(self, primitive: Primitive, *arguments: Any) -> bool:
        if has_run := self._backend.run(primitive, *arguments):
            self._ran.add(primitive.name)
        return has_run
