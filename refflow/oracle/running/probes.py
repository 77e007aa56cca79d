"""Exact probes: inputs whose sums no order of additions can change, which settle a suspect."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from refflow.oracle.bounds.judge import Mismatch, judge
from refflow.oracle.bounds.rounding import IEEE, Profile, is_inexact
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Input
from refflow.oracle.outcome import Outcome

_ONES = [1.0]  # a narrow accumulator stalls
_SIGNS = [1.0, 1.0, -1.0, 1.0, -1.0, -1.0, 1.0]  # a term is lost, or meets the wrong partner
_WIDE = [*_SIGNS * 8, 1.0, 1.0, 2.0**12 + 1]  # TF32 cannot hold the last


def probes(case: Case) -> Iterator[Case]:
    """The same call on small whole numbers."""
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
    """A probe on which the target is wrong, with the truth about it; or None if it passes all."""
    for probe in probes(case):
        truth = Truth(probe, profile=profile)
        found = None if truth.outcome.raised else judge(truth, run(probe))
        if found and found.verdict.is_fault and found.place is not None:
            return probe, found, truth.outcome
    return None
