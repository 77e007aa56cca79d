"""Decides whether a suspect result is a fault, using inputs whose sums are exact in any order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from refflow.oracle.bounds.judge import Mismatch, judge
from refflow.oracle.bounds.rounding import IEEE, Profile, is_inexact
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Input
from refflow.oracle.outcome import Outcome

_ONES = [1.0]  # A sum of ones stops growing in a 16-bit accumulator.
_SIGNS = [1.0, 1.0, -1.0, 1.0, -1.0, -1.0, 1.0]  # These show a term that is lost or paired wrongly.
_WIDE = [*_SIGNS * 8, 1.0, 1.0, 2.0**12 + 1]  # TF32 cannot hold the last of these.


def probes(case: Case) -> Iterator[Case]:
    """Yields the same call with small whole numbers as its inputs."""
    floats = [x for x in case.inputs.values() if is_inexact(x.base)]
    patterns = [(_ONES, _ONES), (_SIGNS, _SIGNS[:5])]
    if all(x.dtype == "float32" for x in floats):
        patterns.append((_WIDE[::-1], _SIGNS[:5]))
    for first, others in patterns if floats else ():
        filled = {x: _filled(x, first if x is floats[0] else others) for x in floats}
        yield case.with_inputs(filled).but(rule="exact probe")


def _filled(x: Input, pattern: list[float]) -> Input:
    values = np.resize(pattern, x.base.shape).astype(x.base.dtype)
    return replace(x, base=values, recipe=f"np.resize({pattern}, {x.base.shape})")


def settle(
    case: Case, mismatch: Mismatch, run: Callable[[Case], Outcome], profile: Profile = IEEE
) -> tuple[Case, Mismatch, Outcome] | None:
    """Returns a probe that the target fails, with the mismatch and the truth, or else None."""
    for probe in probes(case):
        truth = Truth(probe, profile=profile)
        found = None if truth.outcome.raised else judge(truth, run(probe))
        if found and found.verdict.is_fault and found.place is not None:
            return probe, found, truth.outcome
    return None
