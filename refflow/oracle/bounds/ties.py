"""Makes the reference break ties as a kernel did, so that their results can be compared.

A kernel's indices are accepted if they select the right scores. The reference then runs again with
those indices. If the kernel does not return its indices, other tie-breaks are tried, and each row
of the result is compared with the nearest of their results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.oracle.bounds.selections import Selection
from refflow.oracle.bounds.truth import Truth

_FEWEST_TIE_BREAKS, _MOST_TIE_BREAKS, _BUDGET = 4, 48, 3e8  # The budget counts elements of work.

Priority = Callable[[Selection], Array]
"""Gives each score a rank that settles ties. The lowest comes first."""


def alternatives(truth: Truth, results: Mapping[str, Array]) -> Iterator[Truth]:
    """Yields truths that are successively nearer to `results`, by making other valid choices."""
    best = {label: value.array for label, value in truth.outcome.results.items()}
    returned = _returned_indices(truth, results)
    is_all_visible = len(returned) == len(truth.selections)
    count = int(np.clip(_BUDGET / truth.dataflow.work, _FEWEST_TIE_BREAKS, _MOST_TIE_BREAKS))
    random = np.random.default_rng(0)

    def chooser(priority: Priority | None, number: int, selection: Selection) -> Array:
        slack = truth.score_slack(number, selection)
        indices = selection.indices
        if priority is not None:
            indices = _tie_break(selection, slack * random.uniform(-1, 1, slack.shape), priority)
        if number in returned and returned[number].shape[:-1] == indices.shape[:-1]:
            indices = _adopted(selection._replace(indices=indices), returned[number], slack)
        return indices

    priorities = [] if is_all_visible or not _has_ties(truth) else _priorities(results, count)
    for attempt, priority in enumerate([None] * bool(returned) + priorities):
        outcome, has_changed = truth.run_choosing(partial(chooser, priority)), False
        for label, value in outcome.results.items():
            if label in best and value.array.shape == best[label].shape:
                is_nearer = _is_nearer(truth, results[label], value.array, best[label])
                is_nearer = is_nearer | (priority is None and not attempt)
                best[label] = np.where(is_nearer, value.array, best[label])
                has_changed |= bool(is_nearer.any())
        if has_changed:
            yield truth.with_results(best)


def _has_ties(truth: Truth) -> bool:
    for number, selection in enumerate(truth.selections):
        keys, slack = np.sort(selection.keys), truth.score_slack(number, selection)
        if slack.any() or ((keys[..., 1:] == keys[..., :-1]).any() and not selection.is_stable):
            return True
    return False


def _returned_indices(truth: Truth, results: Mapping[str, Array]) -> dict[int, Array]:
    """Returns the kernel's indices for each selection whose leading indices are a result."""
    found = {}
    for number, selection in enumerate(truth.selections):
        for label, value in truth.outcome.results.items():
            if (shape := returned_as(selection, value.array)) is not None:
                theirs = results[label].astype(np.int64).reshape(shape)
                found[number] = np.moveaxis(theirs, selection.dim, -1)
    return found


def returned_as(selection: Selection, result: Array) -> tuple[int, ...] | None:
    """Returns the shape of a selection's leading indices if `result` holds them, or else None."""
    lanes = selection.indices[..., 0].size
    if result.dtype.kind not in "iu" or not result.size or result.size % lanes:
        return None
    leading = np.moveaxis(selection.indices[..., : result.size // lanes], -1, selection.dim)
    return leading.shape if np.array_equal(leading.ravel(), result.ravel()) else None


def _adopted(selection: Selection, theirs: Array, slack: Array) -> Array:
    """Returns indices that begin with the kernel's, `theirs`, in each row where those are valid."""
    keys, count, size = selection.keys, theirs.shape[-1], selection.keys.shape[-1]
    ours = selection.indices[..., :count]
    is_valid = ((theirs >= 0) & (theirs < size)).all(-1, keepdims=True)
    is_valid &= (np.diff(np.sort(theirs)) != 0).all(-1, keepdims=True)
    theirs = ordered = np.where(is_valid, theirs, ours)

    def take(x: Array, indices: Array) -> Array:
        return np.take_along_axis(x, indices, -1)

    if not selection.is_sorted:
        ordered = take(theirs, np.argsort(take(keys, theirs)))
    wanted, given = np.sort(keys)[..., :count], take(keys, ordered)
    allowed = np.maximum(take(slack, ordered), take(slack, ours))
    is_right = (wanted == given) & (not selection.is_stable) | (ordered == ours)
    if keys.dtype.kind == "f":
        is_right |= (np.abs(wanted - given) <= allowed) & (allowed > 0)
    theirs = np.where(is_right.all(-1, keepdims=True), theirs, ours)
    if count == selection.indices.shape[-1]:
        return theirs
    ranks = np.argsort(selection.indices)  # The others follow in the order that they had.
    np.put_along_axis(ranks, theirs, np.arange(-count, 0), -1)
    return np.argsort(ranks)


def _tie_break(selection: Selection, shift: Array, priority: Priority) -> Array:
    keys = selection.keys + shift if shift.any() else selection.keys
    ranks = np.zeros(keys.shape) if selection.is_stable else priority(selection)
    order = np.lexsort((np.broadcast_to(ranks, keys.shape), keys))
    return np.asarray(order[..., : selection.indices.shape[-1]])


def _priorities(results: Mapping[str, Array], count: int) -> list[Priority | None]:
    random = np.random.default_rng(1)

    def by_result(sign: int, selection: Selection) -> Array:
        """Ranks the scores by a result of the same shape, which may show what was chosen."""
        shape = np.moveaxis(selection.keys, -1, selection.dim).shape
        for result in results.values():
            if result.shape == shape and result.dtype.kind != "c":
                return np.moveaxis(sign * result.astype(np.float64), selection.dim, -1)
        return at_random(selection)

    def last_first(selection: Selection) -> Array:
        return -np.arange(selection.keys.shape[-1])

    def at_random(selection: Selection) -> Array:
        return random.random(selection.keys.shape)

    return [partial(by_result, -1), last_first, partial(by_result, 1), *[at_random] * (count - 3)]


def _is_nearer(truth: Truth, actual: Array, new: Array, old: Array) -> Array:
    """Whether `new` is nearer to `actual` than `old` is, for each row that one choice affects."""
    last = truth.selections[-1]
    dims: tuple[int, ...] | None = (-1,) if actual.ndim > 1 else ()
    if last.keys[..., 0].size == 1:
        dims = None
    elif actual.shape == np.moveaxis(last.keys, -1, last.dim).shape:
        dims = (last.dim,)

    def distance(expected: Array) -> Array:
        gap = np.abs(actual.astype(np.result_type(expected, np.float64)) - expected)
        is_same = (actual == expected) | ((actual != actual) & (expected != expected))
        capped = np.nan_to_num(gap, nan=1e100, posinf=1e100)
        return np.asarray(np.where(is_same, 0, np.square(capped)).sum(dims, keepdims=True))

    return np.asarray(distance(new) < distance(old))
