"""Describes how a result is wrong and where. The place often reveals the faulty loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.oracle.bounds import statistics
from refflow.oracle.bounds.elements import Departure
from refflow.oracle.bounds.judge import Verdict, verdict_of
from refflow.oracle.reports import source

_LISTED = 6

_UNSETTLED = (
    "Only a sum whose rounding errors all fall the same way could be this far off, as a serial sum "
    "of equal terms is. `check_kernel` can settle that, and `Profile(any_order=True)` accepts it."
)


class Failure(NamedTuple):
    """A piece of a result that has left its bounds."""

    departure: Departure
    expected: Array
    slices: tuple[slice, ...]  # Where the piece lies in the whole result.


def explain(label: str, actual: Array, failures: Sequence[Failure]) -> tuple[Verdict, str]:
    """Returns the verdict on one output, and a few lines that describe its worst failure."""

    def severity(failure: Failure) -> tuple[bool, bool, float]:
        found = failure.departure
        return not found.is_possible, not found.is_near, found.excess.ratio if found.excess else 0

    found, expected, slices = max(failures, key=severity)
    wrong = np.zeros(actual.shape, bool)
    for each in failures:
        wrong[each.slices] = each.departure.wrong
    place = tuple(at + part.start for at, part in zip(found.place, slices, strict=True))
    given, true = actual[place], expected[found.place]
    element = f"{label}{list(place)}" if place else label
    values = f"got {source.shortest(np.asarray(given))}, but the truth is {true}"
    verdict = verdict_of(found)
    title = "inconclusive" if verdict is Verdict.SUSPECT else verdict
    if found.excess and found.excess.test != statistics.ELEMENT:
        lines = [f"{title}: {found.excess.describe(label)}", f"at {element}: {values}"]
        if not wrong.all():
            lines += [
                f"the parts that stand out hold {wrong.sum()} of {wrong.size} elements",
                *_places(wrong),
            ]
    else:
        lines = [f"{title}: the worst element is {element}", values]
        if found.bound and np.isfinite(error := abs(given - true)):
            share = f"{error / found.bound:.3g} times its bound of {found.bound:.3g}"
            lines.append(f"its error of {error:.3g} is {share}")
        lines += [f"{wrong.sum()} of {wrong.size} elements are out of bounds", *_places(wrong)]
        if kind := _kind(np.asarray(actual[slices])[found.wrong], expected[found.wrong]):
            lines.append(f"they are all {kind}")
    return verdict, "\n  ".join(lines + [_UNSETTLED] * (verdict is Verdict.SUSPECT))


def _places(wrong: Array) -> list[str]:
    lines = []
    for dim, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(tuple(d for d in range(wrong.ndim) if d != dim)))
        lines.append(f"along dim {dim}, of length {length}: {_indices(hit, length)}")
    return lines


def _indices(hit: Array, length: int) -> str:
    first, last, steps = hit[0], hit[-1], set(np.diff(hit).tolist())
    if len(hit) == length:
        return "every index"
    if len(hit) == 1:
        return f"only index {first}"
    if steps == {1}:
        end = f" (the last {len(hit)})" if last == length - 1 else ""
        return f"indices {first} to {last}{end}"
    if len(steps) == 1 and len(hit) > 2:
        return f"indices {first} to {last} in steps of {steps.pop()}"
    if len(hit) > _LISTED:
        return f"{len(hit)} of the indices from {first} to {last}"
    return f"indices {', '.join(map(str, hit))}"


def _kind(actual: Array, expected: Array) -> str | None:
    if actual.dtype.kind not in "fc":
        return None
    kinds = {
        "NaN": np.isnan(actual),
        "infinite": np.isinf(actual),
        "0": actual == 0,
        "too small in size": np.abs(actual) < np.abs(expected),
        "too large in size": np.abs(actual) > np.abs(expected),
    }
    return next((name for name, holds in kinds.items() if holds.all() and holds.size > 1), None)
