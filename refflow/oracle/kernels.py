"""Checks a user's kernel on cases that are generated from one example call."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refflow.core.trees import tree_leaves, tree_map
from refflow.oracle import conversion, matching, variations
from refflow.oracle.bounds.judge import Verdict
from refflow.oracle.bounds.rounding import IEEE, Profile
from refflow.oracle.case import Case, Input
from refflow.oracle.golden.writing import write_cases
from refflow.oracle.matching import InconclusiveError, Judgement
from refflow.oracle.outcome import Raised

_REFUSALS = (AssertionError, NotImplementedError, ValueError)
_RERUNS = 40  # The most calls that are spent on shrinking a failure.


class KernelMismatchError(AssertionError):
    """A kernel is wrong on a case. `kernel(*error.inputs, **error.keywords)` repeats the call."""

    inputs: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass
class KernelReport:
    """The cases on which a kernel was tried. Each is named by the rule that generated it."""

    passed: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # The values are the kernel's errors.
    inconclusive: list[str] = field(default_factory=list)  # Their bounds would accept zeros.
    used: float = 0.0  # The largest share of a bound that any case uses.

    def __str__(self) -> str:
        others = {"refused by the kernel": self.refused, "inconclusive": self.inconclusive}
        rest = "".join(f", {len(cases)} {name}" for name, cases in others.items() if cases)
        return f"{len(self.passed)} cases passed, using up to {self.used:.0%} of a bound{rest}"


def check_kernel(
    kernel: Callable[..., Any] | None,
    reference: Callable[..., Any],
    *example: Any,
    fixed: Collection[int] = (),
    strides: bool = True,
    golden: str | os.PathLike[str] | None = None,
    profile: Profile = IEEE,
    seed: int = 0,
    **kwargs: Any,
) -> KernelReport:
    """Asserts that `kernel` matches `reference` on the example call and on variations of it.

    The variations have sizes around the edges of tiles, other strides, other masks and extreme
    values. Dims of equal size change together, and the sizes in `fixed` never change. With
    `strides=False` every input is contiguous. The kernel gets arrays of the example's kind, and may
    refuse a variation with `AssertionError`, `ValueError` or `NotImplementedError`.

    The first failure is shrunk and raised as `KernelMismatchError`. With `golden`, the cases are
    also written to that folder, and then `kernel` may be None.
    """
    __tracebackhide__ = True
    if kernel is None and golden is None:
        raise TypeError("check_kernel(): without a kernel there must be a `golden` folder to write")
    case = matching.case_of(reference, example, kwargs).but(rule="the example")
    arrays = {id(x): x for x in tree_leaves([example, kwargs]) if conversion.is_array(x)}
    check = _Check(kernel, case, list(arrays.values()), profile)
    cases = list(check.cases(fixed, strides, seed))
    if golden is not None:
        name = getattr(reference, "__name__", type(reference).__name__)
        op = re.sub(r"\W", "", name, flags=re.ASCII) or "kernel"
        usable = [each.but(op=op) for each in cases if check.is_conclusive(each)]
        numbered = ((f"{op}.{number}", each) for number, each in enumerate(usable))
        write_cases(golden, {op: lambda: numbered}, seed, profile=profile)
    return check.run(cases, fixed) if kernel else KernelReport()


class _Check:
    def __init__(
        self, kernel: Callable[..., Any] | None, example: Case, like: list[Any], profile: Profile
    ) -> None:
        self._kernel, self._example, self._like, self._profile = kernel, example, like, profile
        self._expected = matching.Expected(example, profile)
        if self._expected.blind_spot:
            raise InconclusiveError(f"inconclusive: {self._expected.blind_spot}")

    def cases(self, fixed: Collection[int], strides: bool, seed: int) -> Iterator[Case]:
        example, sizes = self._example, dict[int, int]()
        for size in variations.sizes_of(example, fixed):
            smaller = sizes | {size: variations.MODEST}
            if size > variations.MODEST and self._is_accepted(variations.resized(example, smaller)):
                sizes = smaller
        modest = variations.resized(example, sizes)
        yield example
        yield from variations.of_sizes(example, sizes, fixed, seed)
        yield from variations.of_strides(modest) if strides else ()
        yield from variations.of_values(modest, seed)

    def _prepared(self, case: Case) -> matching.Expected | None:
        """Returns None for a case that the reference refuses, or that it answers with NaN."""
        if case is self._example:
            return self._expected
        try:
            expected = matching.Expected(case, self._profile)
        except ValueError:
            return None
        return None if expected.has_nan and not self._expected.has_nan else expected

    def is_conclusive(self, case: Case) -> bool:
        return (expected := self._prepared(case)) is not None and not expected.blind_spot

    def _is_accepted(self, case: Case) -> bool:
        if self._prepared(case) is None:
            return False
        return not self._kernel or not isinstance(self._call(case), _REFUSALS)

    def _arguments(self, case: Case) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pairs = zip(case.inputs.values(), self._like, strict=True)
        made = {x: conversion.like(model, x) for x, model in pairs}
        args, kwargs = tree_map(
            lambda x: made[x] if isinstance(x, Input) else x, (case.args, dict(case.kwargs))
        )
        return args, kwargs

    def _call(self, case: Case) -> Any:
        """Returns the kernel's result, or the exception that it raises."""
        assert self._kernel is not None
        args, kwargs = self._arguments(case)
        try:
            with np.errstate(all="ignore"):
                return self._kernel(*args, **kwargs)
        except Exception as error:
            if case is self._example:
                raise
            return error

    def _judge(self, case: Case, expected: matching.Expected) -> Judgement:
        result = self._call(case)
        if isinstance(result, Exception):
            is_refusal = isinstance(result, _REFUSALS)
            verdict = Verdict.UNSUPPORTED if is_refusal else Verdict.UNEXPECTED_ERROR
            return Judgement(verdict, f"it raises {Raised.of(result)}")
        if (found := expected.judge(result)).verdict is Verdict.SUSPECT:
            return matching.settled(case, self._call, self._profile) or found
        return found

    def run(self, cases: list[Case], fixed: Collection[int]) -> KernelReport:
        __tracebackhide__ = True
        report = KernelReport()
        for case in cases:
            if (expected := self._prepared(case)) is None:
                continue
            found = self._judge(case, expected)
            if found.verdict is Verdict.UNSUPPORTED:
                report.refused[case.rule] = found.message
            elif found.verdict and found.verdict.is_fault:
                raise self._failure(*self._shrunk(case, found, fixed))
            elif found.verdict or expected.blind_spot:
                report.inconclusive.append(case.rule)
            else:
                report.passed.append(case.rule)
                report.used = max(report.used, found.used)
        return report

    def _shrunk(
        self, case: Case, found: Judgement, fixed: Collection[int]
    ) -> tuple[Case, Judgement]:
        """Cuts each size down, by bisection, for as long as the kernel still fails."""
        reruns = _RERUNS
        for size in reversed(variations.sizes_of(case, fixed)):
            passing, failing, start = 0, size, case
            while failing - passing > 1 and reruns:
                # Size 1 is tried first, so a dim that does not matter takes only one attempt.
                attempt = (passing + failing) // 2 if passing else 1
                smaller = variations.cut(start, size, attempt)
                expected, reruns = self._prepared(smaller), reruns - 1
                again = self._judge(smaller, expected) if expected else Judgement(None)
                is_alike = (again.verdict is Verdict.UNEXPECTED_ERROR) == (
                    found.verdict is Verdict.UNEXPECTED_ERROR
                )
                if again.verdict and again.verdict.is_fault and is_alike:
                    case, found, failing = smaller, again, attempt
                else:
                    passing = attempt
        return case, found

    def _failure(self, case: Case, found: Judgement) -> KernelMismatchError:
        shapes = ", ".join(f"{x.dtype}{list(x.values.shape)}" for x in case.inputs.values())
        error = KernelMismatchError(f"{case.rule}, shrunk to ({shapes}): {found.message}")
        error.inputs, error.keywords = self._arguments(case)
        return error
