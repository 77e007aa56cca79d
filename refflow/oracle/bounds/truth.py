"""The truth about a case, and how far from it a correct implementation may land."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from refflow.core.dispatch import reference
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import from_array
from refflow.oracle.bounds import rounding
from refflow.oracle.bounds.exact import Noise, Shadow
from refflow.oracle.bounds.rounding import IEEE, Arithmetic, Profile
from refflow.oracle.case import Case, Input, Judged
from refflow.oracle.outcome import Outcome
from refflow.oracle.targets.backend import BackendTarget
from refflow.oracle.targets.target import Invocation

TRIALS = 16
"""Disturbed runs before a result is blamed. Errors may cancel in a few, but not in all of these."""


class _Reference(BackendTarget):
    """Also runs a case whose op is a function of the user's."""

    def spell(self, case: Case) -> Invocation:
        self._function = case.function
        return Invocation("", case.args, case.kwargs) if case.function else super().spell(case)

    def find(self, path: str) -> Any:
        return super().find(path) if path else self._function


class _Exact(_Reference):
    """Runs cases in exact arithmetic, and reads the shadows."""

    def __init__(self) -> None:
        self.shadow = Shadow()
        self.moved: Mapping[Input, Array] = {}  # values to use in place of some inputs' own
        self.choices: Array | None = None  # rearranges the result that is differentiated
        super().__init__(reference.backend)

    def run(self, case: Case, strict: bool = False) -> Outcome:
        with self.shadow:
            return super().run(case, strict)

    def make(self, input: Input) -> Any:
        tensor = super().make(input)
        if input in self.moved:
            self.shadow.set_exact(tensor, self.moved[input])
        return tensor

    def read(self, tensor: Tensor) -> Array:
        return np.array(self.shadow.exact(tensor))

    def _backward(self, results: Mapping[str, Any]) -> None:
        if self.choices is not None:
            label, first = next(iter(results.items()))
            rows = first.reshape(*self.choices.shape[:-2], -1, first.shape[-1])
            chosen = rows @ from_array(arrays.cast(self.choices, first.dtype))
            results = {label: chosen.reshape(first.shape)}
        super()._backward(results)


@cache
def _targets() -> tuple[_Exact, BackendTarget]:
    """There is one of each, because plans are cached for each backend."""
    return _Exact(), _Reference(reference.backend)


def is_subnormal(values: Array, dtype: str) -> Array:
    """In the dtype that hardware computes in: float16's smallest numbers are normal in float32."""
    smallest = dtypes.finfo(dtypes.accumulator(dtypes.BY_NAME[dtype])).tiny
    return np.asarray((values != 0) & (np.abs(values) < smallest))


class Truth:
    """A case evaluated in float64. Its bounds cost several more runs, so they wait until asked.

    With `choices`, the gradients are those of the first result times that matrix: of the factor
    that has a target's signs and order.
    """

    def __init__(
        self,
        case: Case,
        strict: bool = False,
        choices: Array | None = None,
        profile: Profile = IEEE,
    ) -> None:
        self.case, self._choices, self.profile = case, choices, profile
        self.outcome = self._run(strict=strict)
        self._roundings = _targets()[0].shadow.roundings
        self._noises: dict[bool, Noise] = {}
        self._trials: dict[tuple[bool, int], Outcome] = {}

    def _run(
        self,
        noise: Noise | None = None,
        moved: Mapping[Input, Array] | None = None,
        strict: bool = False,
    ) -> Outcome:
        exact, _ = _targets()
        exact.shadow.reset(noise)
        exact.moved, exact.choices = moved or {}, self._choices
        return exact.run(self.case, strict)

    @cached_property
    def model(self) -> Arithmetic:
        """An op that gives 16-bit results may round to 16 bits on the way too."""
        given = self.outcome.results | self.outcome.gradients or self.outcome.inputs
        found = [dtypes.BY_NAME.get(value.dtype) for value in given.values()]
        models = [Arithmetic(dtype) for dtype in found if dtype and dtype.is_inexact]
        widest = max(models, key=lambda model: model.eps, default=Arithmetic(dtypes.float64))
        return widest._replace(profile=self.profile)

    @cached_property
    def flushed(self) -> Truth | None:
        """The truth once the subnormal inputs are zeros, if there are any."""
        zeroed = {}
        for x in self.case.inputs.values():
            if rounding.is_inexact(x.base) and (tiny := is_subnormal(x.base, x.dtype)).any():
                zeroed[x] = replace(x, base=np.where(tiny, x.base * 0, x.base))
        if not zeroed:
            return None
        return Truth(self.case.with_inputs(zeroed), False, self._choices, self.profile)

    def disturbed(self, label: str, any_order: bool) -> Iterator[Array]:
        """What a value becomes, trial by trial, when each primitive errs by its own bound."""
        noise = self._noises.setdefault(any_order, Noise(self.model._replace(any_order=any_order)))
        expected = self.outcome.values[label].array
        for trial in range(TRIALS if self._roundings else 2):  # a cast goes up or down
            if (any_order, trial) not in self._trials:
                noise.trial = trial
                self._trials[any_order, trial] = self._run(noise)
            value = self._trials[any_order, trial].values.get(label)
            if value is not None and value.array.shape == expected.shape:
                yield value.array

    def ceiling(self, label: str) -> Array | float:
        """A pointwise op is bounded as one function, however many primitives it is written in."""
        inputs = list(self.case.inputs.values())
        truth = self.outcome.values[label].array
        if not (
            self.case.judged is Judged.POINTWISE
            and self._roundings > 1
            and label in self.outcome.results
            and all(rounding.is_inexact(each) for each in [truth, *(x.base for x in inputs)])
        ):
            return np.inf

        def function(values: Sequence[Array]) -> Array:
            return self._run(moved=dict(zip(inputs, values, strict=True))).results[label].array

        values = [arrays.cast(x.values, dtypes.widest(dtypes.BY_NAME[x.dtype])) for x in inputs]
        return self.model.sides * rounding.pointwise(function, values, truth, self.model)

    @cached_property
    def stepwise(self) -> Outcome:
        """The case with every step rounded, which shows where an intermediate overflows."""
        return _targets()[1].run(self.case)
