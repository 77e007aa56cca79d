"""One of refflow's own backends as a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refflow.core import arrays, dtypes
from refflow.core.backend import Backend, Kernel, using
from refflow.core.layout import Layout
from refflow.core.primitive import Call
from refflow.core.storage import Array
from refflow.core.tensor import Tensor, from_array
from refflow.oracle.case import Case, Input, carrier
from refflow.oracle.outcome import Outcome
from refflow.oracle.targets.module import ModuleTarget


class BackendTarget(ModuleTarget):
    """Inputs are made and results read without any op, so that only the case reaches a kernel."""

    def __init__(self, backend: Backend) -> None:
        super().__init__("refflow")
        self.backend = backend
        self.imports += ("", f'refflow.set_backend("{backend.name}")')

    def contiguous(self, input: Input) -> Tensor:
        return from_array(arrays.cast(input.base, dtypes.BY_NAME[input.dtype]))

    def read(self, tensor: Any) -> Array:
        return np.array(arrays.read(tensor, dtypes.BY_NAME[carrier(tensor.dtype.name)]))

    def run(self, case: Case, strict: bool = False) -> Outcome:
        with using(self.backend):
            return super().run(case, strict)


class KernelTarget(BackendTarget):
    """Also says which of the backend's own kernels ran: its fallback would pass any test."""

    def __init__(self, backend: Backend) -> None:
        self._watched = _Watched(backend)
        super().__init__(self._watched)

    def run(self, case: Case, strict: bool = False) -> Outcome:
        self._watched.ran.clear()
        outcome = super().run(case, strict)
        outcome.kernels = frozenset(self._watched.ran)
        return outcome


class _Watched(Backend):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name)
        self._backend = backend
        self.ran: set[str] = set()

    def allocator(self, layout: Layout) -> Callable[[], Tensor]:
        return self._backend.allocator(layout)

    def fallback(self, call: Call) -> Kernel:
        return self._backend.fallback(call)

    def find(self, call: Call) -> Kernel | None:
        if (kernel := self._backend.find(call)) is None:
            return None

        def watched(*tensors: Tensor) -> None:
            self.ran.add(call.primitive.name)
            kernel(*tensors)

        return watched
