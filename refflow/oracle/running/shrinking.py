"""Shrinks a failing case to the smallest input that still fails, within a limit on the work.

Inputs are only cut and rounded, never rearranged. This preserves properties that an op may assume
but does not check, such as sorted values, a symmetric matrix or unique indices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.oracle.case import Case, Input, Judged
from refflow.oracle.cases.inputs import given
from refflow.oracle.reports import source
from refflow.oracle.running.trial import Trial

# A larger case uses up more of the budget: it counts as one run per this many elements.
_ELEMENTS_PER_RUN = 20_000

Axes = tuple[tuple[Input, int], ...]


def shrink(failure: Trial, rerun: Callable[[Case], Trial | None], runs: int) -> Trial:
    """Returns the smallest failing trial found in at most `runs` calls of `rerun`.

    `rerun` runs a smaller case. It returns the trial if that fails in the same way, or else None.
    """
    left = float(runs)
    tried: set[tuple[object, ...]] = set()
    while True:
        for candidate in _candidates(failure):
            if (key := _fingerprint(candidate)) in tried:
                continue
            tried.add(key)
            left -= max(1, candidate.size / _ELEMENTS_PER_RUN)
            if left < 0:
                return failure
            if smaller := rerun(candidate):
                failure = smaller
                break
        else:
            return failure


def _fingerprint(case: Case) -> tuple[object, ...]:
    inputs = ((x.base.shape, hash(x.base.tobytes()), not x.view) for x in case.inputs.values())
    return case.has_gradient, *inputs


def _candidates(failure: Trial) -> Iterator[Case]:
    """Yields smaller cases, with the largest reductions first."""
    case = failure.case
    if "out" in case.kwargs and case.judged is not Judged.POINTWISE:
        return  # An `out` of another shape would be resized, which changes the case.
    inputs = list(case.inputs.values())
    place = failure.mismatch.place if failure.mismatch else None
    for others in _changes(inputs, place, case.judged is Judged.POINTWISE):
        if others:
            yield case.with_inputs(others)


def _changes(
    inputs: list[Input], place: tuple[int, ...] | None, is_pointwise: bool
) -> Iterator[Mapping[Input, Input]]:
    if is_pointwise:
        yield _one_element(inputs, place)
    yield {x: _contiguous(x) for x in inputs if x.view}
    yield {x: replace(x, requires_grad=False) for x in inputs if x.requires_grad}
    groups = _linked_axes(inputs)
    if place is None:
        yield _cut(tuple(dict.fromkeys(axis for axes in groups for axis in axes)), 0, 1)
    for axes in groups:
        x, axis = axes[0]
        length, from_end = x.base.shape[axis], axis - x.base.ndim
        at = place[from_end] if place and len(place) >= -from_end else 0
        yield _cut(axes, *((at, at + 1) if at < length else (0, 1)))
    # Try removing ever smaller parts from either end of an axis, and finally a single element.
    for part in (2, 4, 16, 64, 256, None):
        for axes in groups:
            length = axes[0][0].base.shape[axes[0][1]]
            if gone := length // part if part else 1:
                yield _cut(axes, 0, length - gone)
                yield _cut(axes, gone, length)
    if place is not None:
        for digits in (1, 2, 4):
            yield {x: short for x in inputs if (short := _rounded(x, digits))}


def _one_element(inputs: list[Input], place: tuple[int, ...] | None) -> dict[Input, Input]:
    """Cuts each input down to the one element from which the result at `place` is computed."""
    shaped = [x for x in inputs if x.values.ndim]
    try:
        shape = np.broadcast_shapes(*(x.values.shape for x in shaped))
        at = place if place and len(place) == len(shape) else (0,) * len(shape)
        picked = {x: np.array([np.broadcast_to(x.values, shape)[at]]) for x in shaped}
    except (ValueError, IndexError):  # The inputs do not broadcast, or are empty.
        return {}
    if shape == (1,):
        return {}
    return {x: replace(x, base=one, view=None, recipe=None) for x, one in picked.items()}


def _contiguous(x: Input) -> Input:
    assert x.view is not None
    method, arguments = x.view
    if method == "__getitem__":
        seen = f"{x.recipe}{source.subscript(arguments[0])}"
    elif method == "expand":
        seen = f"np.broadcast_to({x.recipe}, {arguments[0]})"
    else:
        seen = (
            f"{x.recipe}.{method.replace('permute', 'transpose')}({', '.join(map(str, arguments))})"
        )
    return replace(x, base=x.values.copy(), view=None, recipe=x.recipe and f"{seen}.copy()")


def _linked_axes(inputs: list[Input]) -> list[Axes]:
    """Returns groups of axes that may have to be cut together, with the longest first."""
    by_length: dict[int, list[tuple[Input, int]]] = {}
    for x in inputs:
        for axis, length in enumerate(x.base.shape):
            if length > 1 and not (x.view and x.view.method == "expand"):
                by_length.setdefault(length, []).append((x, axis))
    groups: list[Axes] = []
    for _, axes in sorted(by_length.items(), key=lambda item: -item[0]):
        groups.append(tuple(axes))
        # A square matrix stays square, in case it has to stay symmetric.
        groups += [tuple(each for each in axes if each[0] is x) for x, _ in axes]
    return list(dict.fromkeys(groups))


def _cut(axes: Axes, start: int, stop: int) -> dict[Input, Input]:
    cut = {}
    for x in dict.fromkeys(x for x, _ in axes):
        key = tuple(
            slice(start, stop) if (x, i) in axes else slice(None) for i in range(x.base.ndim)
        )
        cut[x] = replace(x, base=x.base[key].copy(), recipe=_sliced(x, key))
    return cut


def _sliced(x: Input, key: tuple[slice, ...]) -> str | None:
    """Returns the NumPy expression for a slice of `x`, or None if `x` has no `recipe`.

    If the recipe already ends in a slice, the two slices are merged into one.
    """
    if not x.recipe:
        return None
    recipe, starts = x.recipe, [0] * len(key)
    if recipe.endswith(_CUT):
        recipe, _, earlier = recipe.removesuffix(_CUT).rpartition("[")
        starts = [int(each.partition(":")[0]) for each in earlier.split(",")]
    spans = (each.indices(length)[:2] for each, length in zip(key, x.base.shape, strict=True))
    text = ", ".join(f"{at + a}:{at + b}" for at, (a, b) in zip(starts, spans, strict=True))
    return f"{recipe}[{text}{_CUT}"


_CUT = '].copy("C")'


def _rounded(x: Input, digits: int) -> Input | None:
    """Returns the input rounded to fewer digits, unless that would create ties."""
    if x.base.dtype.kind != "f" or x.base.size > source.LONGEST_LITERAL:
        return None
    short: Array = np.reshape([float(f"{each:.{digits}g}") for each in x.base.flat], x.base.shape)
    base = given(short, x.dtype).base
    is_alike = np.unique(base).size == np.unique(x.base).size
    if not is_alike or (np.isfinite(base) != np.isfinite(x.base)).any():
        return None
    return None if base.tobytes() == x.base.tobytes() else replace(x, base=base, recipe=None)
