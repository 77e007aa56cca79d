"""Compares a kernel's result with a reference function, within derived error bounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.core.trees import tree_map
from refflow.oracle import conversion, references
from refflow.oracle.bounds import chunks, ties
from refflow.oracle.bounds.elements import Departure, departure, share_used
from refflow.oracle.bounds.judge import Verdict, judge
from refflow.oracle.bounds.rounding import IEEE, Profile, is_inexact
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Input, Judged
from refflow.oracle.outcome import Outcome, Value
from refflow.oracle.reports import patterns
from refflow.oracle.running.probes import probes
from refflow.oracle.targets.target import leaves

_GROSS_ERROR = 1.5  # A check must reject the true result multiplied by this factor.


class InconclusiveError(AssertionError):
    """The result was not shown to be wrong, but the check cannot show that it is right either."""


class Judgement(NamedTuple):
    """What a comparison found."""

    verdict: Verdict | None  # None if the result passes.
    message: str = ""
    used: float = 0.0  # The share of the tightest bound that a passing result uses.


def assert_matches(
    result: Any, reference: Callable[..., Any], *inputs: Any, profile: Profile = IEEE, **kwargs: Any
) -> float:
    """Asserts that `result` is `reference(*inputs, **kwargs)`, as nearly as rounding allows.

    `reference` is a function or a module, written for PyTorch or for refflow. Arrays may be
    NumPy's, PyTorch's or refflow's, or anything with DLPack. Several results go in a tuple or
    a dict. Their dtypes and shapes must be the reference's. `profile` declares the kernel's
    numerical shortcuts, such as TF32 or flushing subnormal numbers to zero.

    Returns the share of the tightest bound that the result uses, from 0 to 1. Raises
    `InconclusiveError` if the bounds are too wide to tell a right result from a wrong one.
    """
    __tracebackhide__ = True
    return prepare(reference, *inputs, profile=profile, **kwargs).assert_matches(result)


def prepare(
    reference: Callable[..., Any], *inputs: Any, profile: Profile = IEEE, **kwargs: Any
) -> Expected:
    """Evaluates a reference once, so that many results can be compared with it cheaply.

    The arguments are those of `assert_matches`, and the inputs are copied.
    """
    return Expected(case_of(reference, inputs, kwargs), profile)


def case_of(
    reference: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Case:
    if not callable(reference):
        raise TypeError(f"reference must be a function or a module, not {type(reference).__name__}")
    made: dict[int, Input] = {}

    def convert(argument: Any) -> Any:
        if not conversion.is_array(argument):
            return argument
        if id(argument) not in made:
            made[id(argument)] = conversion.as_input(argument)
        return made[id(argument)]

    args, keywords = tree_map(convert, (args, dict(kwargs)))
    return Case(args, keywords, function=references.in_refflow(reference))


class Expected:
    """The true result of one call, with its error bounds. `prepare` creates one."""

    def __init__(self, case: Case, profile: Profile = IEEE) -> None:
        self._case = case
        if case.function:
            self._chunks = chunks.chunks(case, profile)
        else:
            self._chunks = [chunks.whole(Truth(case, profile=profile))]
        outcome = self._chunks[-1].truth.outcome
        if outcome.raised or outcome.unsupported:
            raise ValueError(f"the reference itself raises {outcome.raised or outcome.unsupported}")
        self._results = outcome.results

    def assert_matches(self, result: Any) -> float:
        """Does what `oracle.assert_matches` does, with the prepared reference and inputs."""
        __tracebackhide__ = True
        used = enforce(self.judge(result))
        if self.blind_spot:
            raise InconclusiveError(f"inconclusive: {self.blind_spot}")
        return used

    def judge(self, result: Any, negligible_ulps: float = 0) -> Judgement:
        """Compares a result with the truth, without raising.

        An error is ignored if it is at most `negligible_ulps` units in the last place (ulps). The
        ulp is measured at 1 or at the magnitude of the largest element, whichever is smaller.
        """
        if isinstance(result, Mapping):
            keys = getattr(self._case.function, "keys", None)
            if keys is None or set(keys) != set(result):
                wanted = "a tensor or a tuple" if keys is None else f"the keys {keys}"
                text = f"expected {wanted}, but got a dict with the keys {list(result)}"
                return Judgement(Verdict.WRONG_SHAPE, text)
            result = [result[key] for key in keys]
        given = [conversion.as_input(each) for _, each in leaves("result", result)]
        if len(given) != len(self._results):
            counts = f"expected {len(self._results)} results, but got {len(given)}"
            return Judgement(Verdict.WRONG_SHAPE, counts)
        for (label, expected), actual in zip(self._results.items(), given, strict=True):
            of = f" for {label}" * (len(given) > 1)
            if (shape := chunks.shape_of(self._chunks, label)) != actual.base.shape:
                text = f"expected {shape}, but got {actual.base.shape}{of}"
                return Judgement(Verdict.WRONG_SHAPE, f"wrong shape: {text}")
            if expected.is_tensor and expected.dtype != actual.dtype:
                text = f"expected {expected.dtype}, but got {actual.dtype}{of}"
                return Judgement(Verdict.WRONG_DTYPE, f"wrong dtype: {text}")
        values = {label: each.base for label, each in zip(self._results, given, strict=True)}
        with np.errstate(all="ignore"):
            if self._case.judged in (Judged.FACTORS, Judged.LAYOUT):
                return self._judge_by_claims(values)
            return self._judge_values(values, negligible_ulps)

    def _judge_by_claims(self, values: Mapping[str, Array]) -> Judgement:
        truth = self._chunks[0].truth
        results = {at: Value(self._results[at].dtype, x, {}) for at, x in values.items()}
        if (found := judge(truth, Outcome(results, truth.outcome.inputs))) is None:
            return Judgement(None)
        text = f"{found.verdict}: expected {found.expected}, but got {found.actual}"
        return Judgement(found.verdict, text)

    def _judge_values(self, values: Mapping[str, Array], negligible_ulps: float) -> Judgement:
        used = 0.0
        failures: dict[str, list[patterns.Failure]] = {label: [] for label in values}
        for chunk in self._chunks:
            pieces = {label: np.asarray(x[chunk.slices(label)]) for label, x in values.items()}
            if negligible_ulps:
                results = chunk.truth.outcome.results
                pieces = {at: _snapped(x, results[at], negligible_ulps) for at, x in pieces.items()}
            truth, found = _nearest(chunk.truth, pieces)
            for label, each in found.items():
                expected = truth.outcome.results[label].array
                failures[label].append(patterns.Failure(each, expected, chunk.slices(label)))
            if not any(failures.values()):
                used = max([used, *(share_used(truth, label, x) for label, x in pieces.items())])
        if not any(failures.values()):
            return Judgement(None, used=used)

        def rank(label: str) -> tuple[bool, bool]:  # Wrong indices explain wrong values.
            is_certain = any(not each.departure.is_possible for each in failures[label])
            return is_certain, not is_inexact(values[label])

        label = max((label for label in values if failures[label]), key=rank)
        verdict, message = patterns.explain(label, values[label], failures[label])
        return Judgement(verdict, message)

    @property
    def has_nan(self) -> bool:
        parts = (x.array for chunk in self._chunks for x in chunk.truth.outcome.results.values())
        return any(is_inexact(x) and np.isnan(x).any() for x in parts)

    @cached_property
    def blind_spot(self) -> str | None:
        """Says which grossly wrong result would pass, if one would.

        An output that is mathematically zero, as some gradients are, is ignored if other outputs
        can be judged.
        """
        floats = [label for label, value in self._results.items() if is_inexact(value.array)]
        with np.errstate(all="ignore"):
            nonzero = [label for label in floats if not self._is_zero(label)]
            blind = {
                label: what
                for label in nonzero
                for factor, what in ((_GROSS_ERROR, "an error of 50%"), (0.0, "zeros"))
                if self._accepts(label, factor)
            }
            if len(blind) < len(nonzero):
                blind = {at: what for at, what in blind.items() if not self._accepts(at, 1e4)}
        for label, what in blind.items():
            return (
                f"the bounds of {label} would also accept {what}, because the reference's own "
                "rounding errors are as large as its result. Choose inputs that cancel or "
                "underflow less, or write the reference's sensitive steps in a wider dtype."
            )
        return None

    def _is_zero(self, label: str) -> bool:
        parts = (chunk.truth.outcome.results[label].array for chunk in self._chunks)
        return not any(x[np.isfinite(x)].any() for x in parts)

    def _accepts(self, label: str, factor: float) -> bool:
        for truth, _ in self._chunks:
            x = truth.outcome.results[label].array
            if departure(truth, label, np.asarray(np.where(np.isfinite(x), x * factor, x))):
                return False
        return True


def enforce(judgement: Judgement, subject: str = "") -> float:
    """Raises unless the result has passed, and returns the share of its bound that it uses."""
    __tracebackhide__ = True
    if judgement.verdict is None:
        return judgement.used
    kind = InconclusiveError if judgement.verdict is Verdict.SUSPECT else AssertionError
    raise kind(f"{subject}: {judgement.message}" if subject else judgement.message)


def settled(case: Case, run: Callable[[Case], Any], profile: Profile) -> Judgement | None:
    """Decides whether a suspect kernel is wrong, by running it on inputs whose sums are exact.

    Returns None if each of those inputs is refused by the reference or by the kernel.
    """
    judgement = None
    for probe in probes(case):
        try:
            expected = Expected(probe, profile)
        except ValueError:
            continue
        if isinstance(result := run(probe), Exception):
            continue
        if (found := expected.judge(result)).verdict and found.verdict.is_fault:
            return found._replace(message=f"on small whole numbers, {found.message}")
        judgement = Judgement(None, used=1.0)
    return judgement


def _snapped(actual: Array, expected: Value, ulps: float) -> Array:
    """Replaces the elements that have negligible errors by their true values."""
    truth = expected.array
    if not (expected.is_tensor and is_inexact(truth)):
        return actual
    eps = dtypes.finfo(dtypes.accumulator(dtypes.BY_NAME[expected.dtype])).eps
    scale = min(np.abs(truth[np.isfinite(truth)]).max(initial=0), 1)
    return np.where(np.abs(actual - truth) <= ulps * eps * scale, truth, actual)


def _nearest(truth: Truth, values: Mapping[str, Array]) -> tuple[Truth, dict[str, Departure]]:
    """Returns the right answer that is nearest to `values`, and how they depart from it."""

    def departures(truth: Truth) -> dict[str, Departure]:
        return {at: found for at, x in values.items() if (found := departure(truth, at, x))}

    if (found := departures(truth)) and truth.selections:
        for truth in ties.alternatives(truth, values):  # noqa: B020
            if not (found := departures(truth)):
                break
    return truth, found
