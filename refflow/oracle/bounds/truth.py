"""The true result of a case, and the reruns that show how far from it a correct kernel may land."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from refflow.core import random
from refflow.core.dispatch import reference
from refflow.core.dispatch.primitive_modes import without_primitive_modes
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import from_array
from refflow.oracle.bounds import rounding, statistics
from refflow.oracle.bounds.dataflow import is_narrow
from refflow.oracle.bounds.exact import ErrorModel, Shadow, is_discrete
from refflow.oracle.bounds.noise import Drift, Noise, Precision
from refflow.oracle.bounds.rounding import IEEE, Arithmetic, Profile
from refflow.oracle.bounds.selections import Chooser, Selection, Selections
from refflow.oracle.bounds.worst_case import StepBounds, WorstCase
from refflow.oracle.case import Case, Derivative, Input, Judged
from refflow.oracle.outcome import Outcome
from refflow.oracle.targets.backend import BackendTarget
from refflow.oracle.targets.target import Invocation
from refflow.transforms import autocast

TRIALS = 16
"""The most noisy or worst-case reruns. Errors may cancel in a few runs, but not in this many."""

FEWEST_TRIALS = 2
# The total work of all noisy runs, counted in elements. A large case gets fewer runs.
_NOISE_BUDGET = 4e7
_WORST_CASE_BUDGET = 1e6  # The most work in one run for which worst-case bounds are derived too.
_SCORE_SIGMAS = 6


class _Reference(BackendTarget):
    """The reference backend, which can also run a case whose op is a function of the user's."""

    def spell(self, case: Case) -> Invocation:
        self._function = case.function
        return Invocation("", case.args, case.kwargs) if case.function else super().spell(case)

    def find(self, path: str) -> Any:
        return super().find(path) if path else self._function


class _Exact(_Reference):
    """Runs a case under a `Shadow`, and reads the results in float64."""

    shadow: Shadow
    moved: Mapping[Input, Array]  # Values to use in place of some inputs' own.
    choices: Array | None  # A matrix that rearranges the result before it is differentiated.

    def make(self, input: Input) -> Any:
        tensor = super().make(input)
        if input in self.moved:
            self.shadow.set_exact(tensor, self.moved[input])
        return tensor

    def read(self, tensor: Tensor) -> Array:
        return np.array(self.shadow.exact(tensor))

    def _differentiate(
        self, case: Case, results: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Fills in missing second derivatives with zeros, to compare with the target's."""
        found = super()._differentiate(case, results, inputs)
        if case.derivative is Derivative.HVP:
            for name, x in inputs.items():
                if x.requires_grad and x.grad is None:
                    found[f"{name}.grad"] = x.new_zeros(x.shape)
        return found

    def _backward(self, results: Mapping[str, Any]) -> None:
        if self.choices is not None:
            label, first = next(iter(results.items()))
            rows = first.reshape(*self.choices.shape[:-2], -1, first.shape[-1])
            chosen = rows @ from_array(arrays.cast(self.choices, first.dtype))
            results = {label: chosen.reshape(first.shape)}
        super()._backward(results)


@cache
def _prototype(kind: type[_Reference]) -> Any:
    """Returns a target to copy, which is cheaper than constructing one for each run."""
    return kind(reference.backend)


def is_subnormal(values: Array, dtype: str) -> Array:
    """Whether values are subnormal in the dtype that hardware computes in, such as float32."""
    smallest = dtypes.finfo(dtypes.accumulator(dtypes.BY_NAME[dtype])).tiny
    return np.asarray((values != 0) & (np.abs(values) < smallest))


class Truth:
    """A case evaluated in float64. The reruns that give its bounds are made when first needed.

    `choices` is a matrix that gives a factor, such as a matrix of eigenvectors, the signs and order
    that the target chose. The first result is multiplied by it before it is differentiated. An
    intermediate result of more than `limit` elements raises `TooLargeError`.
    """

    def __init__(
        self,
        case: Case,
        strict: bool = False,
        choices: Array | None = None,
        profile: Profile = IEEE,
        limit: float = np.inf,
    ) -> None:
        self.case, self._choices, self.profile = case, choices, profile
        self._stream = random.get_rng_state() if case.function else None
        self.outcome, shadow = self._run(ErrorModel(), strict=strict, limit=limit)
        self.dataflow = shadow.dataflow
        self.selections = shadow.selections.made if shadow.selections else []
        self._own_outcome = self.outcome  # `with_results` replaces `outcome`, but not this.
        self._step_bounds: dict[bool, StepBounds] = {False: {}, True: {}}
        self._worst_cases: dict[tuple[bool, int], Outcome] = {}
        self._noisy: list[Outcome] = []
        self._score_energy: dict[int, Array] = {}
        self._limits: dict[tuple[str, int], statistics.Limits | None] = {}

    def _run(
        self,
        errors: ErrorModel,
        chooser: Chooser | None = None,
        moved: Mapping[Input, Array] | None = None,
        strict: bool = False,
        limit: float = np.inf,
    ) -> tuple[Outcome, Shadow]:
        selections = Selections(chooser) if self.case.function else None
        target = copy.copy(_prototype(_Exact))
        target.shadow = shadow = Shadow(errors, selections, limit)
        target.moved, target.choices = moved or {}, self._choices
        with self._isolated() as stack:
            if selections:
                stack.enter_context(selections)
            with shadow:
                outcome: Outcome = target.run(self.case, strict)
        if self.case.function:
            outcome.inputs = {}
        return outcome, shadow

    def _isolated(self) -> ExitStack:
        """Isolates a user's function from the caller's modes, and restores its random state."""
        stack = ExitStack()
        if self._stream is not None:
            for context in (without_primitive_modes(), autocast.using(()), random.fork_rng()):
                stack.enter_context(context)
            random.set_rng_state(self._stream)
        return stack

    def run_choosing(self, chooser: Chooser) -> Outcome:
        """Evaluates the case again, with `chooser` to break its ties."""
        return self._run(ErrorModel(), chooser)[0]

    def with_results(self, results: Mapping[str, Array]) -> Truth:
        """Returns a copy of this truth with other results that are equally correct."""
        other, own = copy.copy(self), self.outcome.results
        other.outcome = Outcome({at: own[at]._replace(array=results[at]) for at in own})
        other._limits = {}
        return other

    def _same_choices(self, number: int, selection: Selection) -> Array:
        """Reuses the indices that the truth selected, so that a rerun differs only by rounding."""
        own = self.selections[number].indices if number < len(self.selections) else None
        return (
            own if own is not None and own.shape == selection.indices.shape else selection.indices
        )

    def _reruns(self, outcomes: Sequence[Outcome], label: str) -> Iterator[Array]:
        shape = self.outcome.values[label].array.shape
        values = (each.values.get(label) for each in outcomes)
        return (each.array for each in values if each is not None and each.array.shape == shape)

    @cached_property
    def model(self) -> Arithmetic:
        """The arithmetic of the worst case, in which no step is more precise than the results."""
        given = self.outcome.results | self.outcome.gradients or self.outcome.inputs
        found = [dtypes.BY_NAME.get(value.dtype) for value in given.values()]
        models = [Arithmetic(dtype) for dtype in found if dtype and dtype.is_inexact]
        widest = max(models, key=lambda model: model.eps, default=Arithmetic(dtypes.float64))
        return widest._replace(profile=self.profile)

    @cached_property
    def precision(self) -> Precision:
        """The arithmetic of the noisy runs, in which each step has its own dtype."""
        inputs = [dtypes.BY_NAME[name] for name in self.case.dtypes]
        outputs = [dtypes.BY_NAME.get(each.dtype) for each in self.outcome.values.values()]
        results = [each for each in outputs if each is not None and is_narrow(each)]
        narrow = [each.to_real() for each in (*inputs, *results) if is_narrow(each)]
        halves = [each for each in narrow if each.itemsize == 2]
        working = max(halves, key=lambda each: dtypes.finfo(each).eps, default=None)
        final = self.dataflow.final_additions
        return Precision(self.profile, working, any(map(is_narrow, inputs)), bool(results), final)

    @property
    def is_narrow(self) -> bool:
        """Whether a correct kernel may round anything to 16 bits or fewer."""
        return self.dataflow.has_narrow_steps or self.precision.working is not None

    @property
    def has_worst_case(self) -> bool:
        """Whether each element is also held to a worst-case bound.

        Those bounds are sharp for a single step and for small computations in float32 or float64.
        Elsewhere they cost much and add nothing to the noise model.
        """
        flow = self.dataflow
        if not self.case.function:
            return True
        if self.selections:
            return False
        if flow.roundings + flow.has_narrow_steps <= 1 and flow.steps <= 2:
            return flow.work <= 8 * _WORST_CASE_BUDGET
        return flow.work <= _WORST_CASE_BUDGET and not self.is_narrow

    def worst_cases(self, label: str, any_order: bool) -> Iterator[Array]:
        """Yields the value at `label` from each trial in which every step errs by its bound."""
        model = self.model._replace(any_order=any_order)
        # If only casts round, two trials are enough: one rounds up, and the other down.
        for trial in range(TRIALS if self.dataflow.roundings else 2):
            if (any_order, trial) not in self._worst_cases:
                errors = WorstCase(model, trial, self._step_bounds[any_order])
                self._worst_cases[any_order, trial] = self._run(errors)[0]
            yield from self._reruns([self._worst_cases[any_order, trial]], label)

    def ceiling(self, label: str) -> Array | float:
        """Bounds a pointwise op as one function, however many primitives it is written in."""
        inputs = list(self.case.inputs.values())
        truth = self.outcome.values[label].array
        if not (
            self.case.judged is Judged.POINTWISE
            and self.dataflow.roundings > 1
            and label in self.outcome.results
            and all(rounding.is_inexact(each) for each in [truth, *(x.base for x in inputs)])
        ):
            return np.inf

        def function(values: Sequence[Array]) -> Array:
            moved = dict(zip(inputs, values, strict=True))
            return self._run(ErrorModel(), moved=moved)[0].results[label].array

        values = [arrays.cast(x.values, dtypes.widest(dtypes.BY_NAME[x.dtype])) for x in inputs]
        return self.model.sides * rounding.pointwise(function, values, truth, self.model)

    @property
    def trials(self) -> int:
        """The number of noisy runs. With many elements, a few runs estimate the noise well."""
        size = min((each.array.size for each in self.outcome.values.values()), default=0)
        fewest = FEWEST_TRIALS if size >= 1 << 16 else 4 if size >= 1 << 8 else 8
        return int(np.clip(_NOISE_BUDGET / max(self.dataflow.work, 1), fewest, TRIALS))

    def noisy(self, label: str, trials: int | None = None) -> list[Array]:
        """Returns the value at `label` from runs whose steps err as a correct kernel's do."""
        return list(self._reruns(self._noisy_runs(trials or self.trials), label))

    def _noisy_runs(self, trials: int) -> list[Outcome]:
        while len(self._noisy) < trials:
            outcome, shadow = self._run(Noise(self.precision, len(self._noisy)), self._same_choices)
            self._noisy.append(outcome)
            made = shadow.selections.made if shadow.selections else []
            for number, (own, other) in enumerate(zip(self.selections, made, strict=False)):
                if own.keys.dtype.kind == "f" and own.keys.shape == other.keys.shape:
                    change = np.nan_to_num(other.keys - own.keys, posinf=0, neginf=0)
                    self._score_energy[number] = self._score_energy.get(number, 0) + change**2
        return self._noisy[:trials]

    def score_slack(self, number: int, selection: Selection) -> Array:
        """Returns how far rounding errors may move each score of a selection."""
        self._noisy_runs(self.trials)
        energy = self._score_energy.get(number)
        if energy is None or energy.shape != selection.keys.shape:
            return np.zeros(selection.keys.shape)
        variance = np.maximum(energy, np.median(energy, -1, keepdims=True)) / len(self._noisy)
        return np.asarray(_SCORE_SIGMAS * np.sqrt(variance))

    def limits(self, label: str, trials: int | None = None) -> statistics.Limits | None:
        """Returns the noise model's limits for a value of floats, or None if it has no noise."""
        key = label, trials or self.trials
        if key not in self._limits:
            name, expected, _ = self.outcome.values[label]
            own = self._own_outcome.values[label].array
            runs = self.noisy(label, trials)
            deviations = [np.asarray(np.where(each == own, 0, each - own)) for each in runs]
            is_finite = np.isfinite(own)
            self._limits[key] = None
            dtype = dtypes.BY_NAME.get(name, dtypes.float64)
            is_noisy = len(runs) > 1 and any(each[is_finite].any() for each in deviations)
            if is_noisy and not is_discrete(dtype):
                self._limits[key] = statistics.limits(expected, dtype, deviations)
        return self._limits[key]

    def across_jumps(self, label: str) -> list[Array]:
        """Returns the value at `label` from reruns that push close decisions each way.

        A decision, such as a comparison or a floor, is close if a rounding error could change it.
        """
        return list(self._reruns(self._drifted, label))

    @cached_property
    def _drifted(self) -> list[Outcome]:
        directions = (1, -1) if self.dataflow.has_jumps else ()
        return [self._run(Drift(self.precision, to), self._same_choices)[0] for to in directions]

    @cached_property
    def flushed(self) -> Truth | None:
        """The truth for the same inputs with zeros in place of subnormals, if there are any."""
        zeroed = {}
        for x in self.case.inputs.values():
            if rounding.is_inexact(x.base) and (tiny := is_subnormal(x.base, x.dtype)).any():
                zeroed[x] = replace(x, base=np.where(tiny, x.base * 0, x.base))
        if not zeroed:
            return None
        return Truth(self.case.with_inputs(zeroed), False, self._choices, self.profile)

    @cached_property
    def stepwise(self) -> Outcome:
        """The outcome with every step rounded, which reveals overflow in intermediate results."""
        with self._isolated():
            outcome: Outcome = copy.copy(_prototype(_Reference)).run(self.case)
        return outcome
