"""Collects how an op's error varies with its input, from the cases that were run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.bounds.elements import rounded, same
from refflow.oracle.case import Judged
from refflow.oracle.outcome import Value
from refflow.oracle.running.trial import Trial, main_dtype

_POINTS = 300
_AROUND = 100  # Inputs are shown up to this factor away from the failing ones.

Point = tuple[float, float]


class Plot(NamedTuple):
    """Pairs of an input and its error, in units in the last place (ulps).

    An error is infinite if only one of the actual and true values is finite.
    """

    dtype: str
    along: str  # The quantity on the horizontal axis.
    points: list[Point]
    blamed: list[Point]  # The worst element of each failing case.


def plot(failures: Sequence[Trial], trials: Sequence[Trial]) -> Plot | None:
    """Plots errors against the first input: its values for a pointwise op, or else its size."""
    first = failures[0]
    dtype = main_dtype(first.case)
    if not first.mismatch or first.mismatch.place is None or not first.case.inputs:
        return None
    is_gradient = ".grad" in first.mismatch.shown
    is_pointwise = first.case.judged is Judged.POINTWISE
    failing = {id(each) for each in failures}
    points: list[Array] = []
    blamed: list[Point] = []
    for trial in trials:
        if main_dtype(trial.case) != dtype or trial.case.judged is not first.case.judged:
            continue
        x = next(iter(trial.case.inputs.values())).values
        for label, error in _errors(trial, is_gradient):
            if is_pointwise and (x.shape != error.shape or x.dtype.kind == "c"):
                continue
            along = x if is_pointwise else np.full(error.shape, x.size)
            pairs = np.stack([along, error], -1).astype(float)
            flat = pairs.reshape(-1, 2)
            points.append(flat if is_pointwise else flat[[error.argmax()]])
            place = trial.mismatch.place if trial.mismatch and id(trial) in failing else None
            if trial.mismatch and place is not None and trial.mismatch.shown.startswith(label):
                blamed += _finite(pairs[place][None]) if len(place) == error.ndim else []
    if not blamed:
        return None
    along_what = "first input" if is_pointwise else "elements in the first input"
    every = np.concatenate(points)
    if is_pointwise and min(sizes := [abs(x) for x, _ in blamed]):
        size = np.abs(every[:, 0])
        every = every[(size >= min(sizes) / _AROUND) & (size <= max(sizes) * _AROUND)]
    return Plot(dtype, along_what, _thinned(every), blamed)


def _errors(trial: Trial, of_gradients: bool) -> Iterator[tuple[str, Array]]:
    for label, value in (
        trial.expected.gradients if of_gradients else trial.expected.results
    ).items():
        actual = trial.actual.values.get(label)
        stated = dtypes.BY_NAME.get(value.dtype)
        is_comparable = actual is not None and actual.array.shape == value.array.shape
        if (
            actual is not None
            and is_comparable
            and stated
            and stated.is_inexact
            and value.array.size
        ):
            yield label, _in_ulps(value, actual.array, stated)


def _in_ulps(truth: Value, actual: Array, dtype: dtypes.dtype) -> Array:
    info = dtypes.finfo(dtype.to_real())
    with np.errstate(all="ignore"):
        ulp = info.eps * 2 ** np.floor(np.log2(np.maximum(np.abs(truth.array), info.tiny)))
        error = np.nan_to_num(np.abs(actual - truth.array) / ulp, nan=np.inf, posinf=np.inf)
        return np.where(same(actual, rounded(truth.array, truth.dtype)) & np.isinf(error), 0, error)


def _finite(points: Array) -> list[Point]:
    return [(x, y) for x, y in points.tolist() if np.isfinite(x)]


def _thinned(points: Array) -> list[Point]:
    """Keeps one point in each cell of a logarithmic grid, which is coarsened until few remain."""
    points = points[np.isfinite(points[:, 0])]
    logarithms = np.sign(points) * np.arcsinh(np.minimum(np.abs(points), 1e250) * [1e50, 1])
    grid = 0.05
    while len(points) > _POINTS:
        patches = np.round(logarithms / grid) @ [1, 1j]
        _, kept = np.unique(patches, return_index=True)
        points, logarithms, grid = points[kept], logarithms[kept], grid * 1.5
    return _finite(points)
