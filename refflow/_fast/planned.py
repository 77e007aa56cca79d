"""Kernels whose plans are still made in Python, and kept for each shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow._fast.loops import Unsupported
from refflow._fast.message import CKernel
from refflow.core.backend import Kernel
from refflow.core.call import describe, flatten


class Planned(CKernel):
    """Takes the kernel of the first maker that has one."""

    def __init__(self, *makers: Callable[..., Kernel | None]) -> None:
        super().__init__("")
        self.makers = makers
        self.made: dict[Any, Kernel | None] = {}

    def run(
        self, primitive: Any, results: Any, operands: Any, attributes: Any, dry_run: bool = False
    ) -> bool:
        call = describe(primitive, results, operands, attributes)
        if (key := call.key()) not in self.made:
            if len(self.made) > 1024:
                self.made.clear()
            self.made[key] = self._make(call)
        kernel = self.made.get(key)
        if kernel and not dry_run:
            kernel(*results, *flatten(operands))
        return kernel is not None

    def _make(self, call: Any) -> Kernel | None:
        if any(layout.conj or layout.neg or not layout.numel for layout in call.layouts):
            return None
        for maker in self.makers:
            try:
                return maker(*call.results, *call.operands, **call.attributes)
            except Unsupported:
                continue
        return None
