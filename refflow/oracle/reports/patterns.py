"""Where the bad elements of a result lie, in words: that often names the faulty loop."""

from __future__ import annotations

import numpy as np

from refflow.core.tensor.storage import Array

_LISTED = 6


def describe(wrong: Array, actual: Array, expected: Array) -> list[str]:
    lines = [f"{wrong.sum()} of {wrong.size} elements are out of bounds"]
    for dim, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(tuple(d for d in range(wrong.ndim) if d != dim)))
        lines.append(f"along dim {dim}, of length {length}: {_indices(hit, length)}")
    if kind := _kind(actual[wrong], expected[wrong]):
        lines.append(f"they are all {kind}")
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
    shown = ", ".join(map(str, hit[:_LISTED]))
    return f"indices {shown}" + f", ... ({len(hit)} in all)" * (len(hit) > _LISTED)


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
