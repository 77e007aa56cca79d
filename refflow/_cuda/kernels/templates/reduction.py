"""Kernels from the templates `reduction.cu` and `scan.cu` in `cuda_src/reductions/`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from refflow._cuda.kernels.templates.teams import Layout, Teams, per_row_meta
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor.metadata import Shape, TensorMeta


class Fold(NamedTuple):
    """The four formulas that `cuda_src/reductions/folds.cuh` needs, in the arrays of a `Teams`."""

    name: str
    term: str
    start: str
    finish: str
    combine: str = "a + b"

    def reducing(self, teams: Teams) -> Kernel:
        return teams.kernel(lambda layout: self._launch("reductions/reduction.cu", layout, 1))

    def scanning(self, teams: Teams) -> Kernel:
        return self._launch("reductions/scan.cu", Layout(teams, lanes=1), passes=2)

    def _launch(self, template: str, layout: Layout, passes: int) -> Kernel:
        formulas = {name.upper(): getattr(self, name) for name in self._fields[1:]}
        source = layout.source(template, self.name, layout.useful_parts, formulas)
        return layout.launch(source, layout.useful_parts, passes)


@dataclass(frozen=True)
class Reduction:
    """A reduction as four C++ expressions, which may name attributes.

    Called with metadata, it makes their kernel.
    """

    name: str
    combine: str  # Combines two totals, `a` and `b`.
    start: str  # The total of no elements. `T` is the type of `x`.
    term: str = "x"  # Turns the element `x` at position `i` into a total.
    finish: str = "a"  # Turns the total `a` of `n` terms into the result.
    takes_complex: bool = False

    def __call__(
        self, result: TensorMeta, x: TensorMeta, *, dims: Shape, **constants: float
    ) -> Kernel | None:
        if x.dtype.is_complex and not self.takes_complex:
            return None
        arrays = {"result": per_row_meta(result, x.shape, dims), "x": x}
        keep_order = bool(re.search(r"\bi\b", self.term))
        return self.fold.reducing(Teams(arrays, dims, constants=constants, keep_order=keep_order))

    def scan(self, result: TensorMeta, x: TensorMeta, *, dims: Shape) -> Kernel | None:
        """Returns the kernel that writes the running result at each term."""
        if x.dtype.is_complex:
            return None
        return self.fold.scanning(Teams({"result": result, "x": x}, dims, keep_order=True))

    @property
    def fold(self) -> Fold:
        return Fold(self.name, self.term, self.start, f"result = {self.finish}", self.combine)
