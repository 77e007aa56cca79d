"""Whether the elements of one result are among the answers that a case allows."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.bounds.rounding import is_inexact
from refflow.oracle.bounds.truth import Truth, is_subnormal
from refflow.oracle.case import Judged

# Several trials cannot all cancel down to a thousandth, so an error that far out needs no more.
_FEW_TRIALS, _FAR_OUT = 4, 1000


class Departure(NamedTuple):
    """The worst element of a result that has left its bounds."""

    place: tuple[int, ...]
    bound: float
    is_near: bool  # the first digit is right, and half of those that the bound vouches for
    is_possible: bool  # a sum in the worst order could give it
    wrong: Array  # which elements have left their bounds


def rounded(values: Array, dtype: str) -> Array:
    """The nearest values that the dtype holds."""
    stated = dtypes.BY_NAME.get(dtype)
    if stated is None or not stated.is_inexact:
        return values
    return arrays.cast(arrays.cast(np.asarray(values), stated), dtypes.widest(stated))


def same(a: Array, b: Array) -> Array:
    """NaN is the same as NaN, and a zero's sign is free."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def departure(truth: Truth, label: str, actual: Array) -> Departure | None:
    dtype, expected, _ = truth.outcome.values[label]
    actual = actual.astype(expected.dtype)
    wrong = np.asarray(~same(actual, rounded(expected, dtype)))
    if wrong.any():
        wrong = wrong & ~_is_free(truth, label, actual)
    if wrong.any() and truth.profile.flush_to_zero:
        wrong = wrong & ~_is_flushed(truth, label, actual)
    if not wrong.any():
        return None
    if not is_inexact(expected):
        return _of_integers(truth, label, actual, wrong)

    wrong, bound = _outside(truth, label, actual, wrong, any_order=False)
    if not wrong.any():
        return None
    outside = wrong
    impossible, widest = _outside(truth, label, actual, wrong, any_order=True)
    if impossible.any():
        wrong, bound = impossible, widest
    excess = np.nan_to_num(np.abs(actual - expected) / bound, nan=np.inf, posinf=np.inf)
    index = _place(np.where(wrong, excess, -1))
    has_a_digit = abs(actual[index] - expected[index]) <= abs(expected[index]) / 10
    is_near = has_a_digit and excess[index] <= 1 / math.sqrt(truth.model.eps)
    return Departure(index, float(bound[index]), bool(is_near), not impossible.any(), outside)


def _outside(
    truth: Truth, label: str, actual: Array, wrong: Array, any_order: bool
) -> tuple[Array, Array]:
    """Those of the `wrong` elements that no disturbed run reaches, and how far the runs reached."""
    dtype, expected, _ = truth.outcome.values[label]
    error, ceiling = np.abs(actual - expected), truth.ceiling(label)
    bound = np.zeros(expected.shape)
    for trial, disturbed in enumerate(truth.disturbed(label, any_order), 1):
        # A run that lands on the other side of a singularity makes the bound infinite.
        reach = np.nan_to_num(np.abs(disturbed - expected), nan=np.inf, posinf=np.inf)
        bound = np.fmin(np.maximum(bound, np.where(same(disturbed, expected), 0, reach)), ceiling)
        overflows = np.isinf(actual) & (
            rounded(expected + np.sign(actual) * bound, dtype) == actual
        )
        wrong = wrong & ~((error <= bound) | np.isinf(bound) | overflows)
        if not wrong.any() or (
            trial >= _FEW_TRIALS and not (error <= _FAR_OUT * bound)[wrong].any()
        ):
            break
    return np.asarray(wrong), np.asarray(bound)


def _of_integers(truth: Truth, label: str, actual: Array, wrong: Array) -> Departure | None:
    """They are exact, unless they come from floats that rounding could have moved across a jump."""
    low = high = truth.outcome.values[label].array
    for disturbed in truth.disturbed(label, any_order=False):
        low, high = np.minimum(low, disturbed), np.maximum(high, disturbed)
        wrong = np.asarray(wrong & ((actual < low) | (actual > high)))
        if not wrong.any():
            return None
    return Departure(_place(wrong), 0.0, is_near=False, is_possible=False, wrong=wrong)


def _is_free(truth: Truth, label: str, actual: Array) -> Array:
    """Where an answer other than the truth is as good."""
    outcome, case = truth.outcome, truth.case
    expected = outcome.values[label].array
    if not is_inexact(expected):
        is_index = case.ties_along is not None and label in outcome.results
        return _names_an_equal(truth, expected, actual) if is_index else np.asarray(False)
    free = np.zeros(expected.shape, bool)
    if not np.isfinite(actual).all() and (stepwise := truth.stepwise.values.get(label)):
        free |= ~np.isfinite(actual) & same(actual, stepwise.array)
    if label in outcome.gradients:  # there is no derivative to be right about
        free |= ~np.isfinite(expected)
        result = next(iter(outcome.results.values())).array
        if case.judged is Judged.POINTWISE and result.shape == expected.shape:
            free |= ~np.isfinite(result)
    return free


def _is_flushed(truth: Truth, label: str, actual: Array) -> Array:
    """Where the answer is right if subnormal numbers, going in or coming out, are zeros."""
    dtype, expected, _ = truth.outcome.values[label]
    right = np.zeros(expected.shape, bool)
    if is_inexact(expected) and dtype in dtypes.BY_NAME:
        right |= is_subnormal(expected, dtype) & (actual == 0)
    other = truth.flushed.outcome.values.get(label) if truth.flushed else None
    if truth.flushed and other is not None and other.array.shape == actual.shape:
        found = departure(truth.flushed, label, actual)
        right |= True if found is None else ~found.wrong
    return right


def _names_an_equal(truth: Truth, expected: Array, actual: Array) -> Array:
    """Whether each index points at the same value as the expected one, and none is used twice."""
    x = np.atleast_1d(next(iter(truth.case.inputs.values())).values)
    dim = (truth.case.ties_along or 0) % x.ndim
    shape = (*x.shape[:dim], -1, *x.shape[dim + 1 :])
    theirs, ours = actual.reshape(shape), expected.reshape(shape)
    repeats = np.diff(np.sort(theirs, dim), axis=dim) == 0
    if repeats.any() or theirs.min() < 0 or theirs.max() >= x.shape[dim]:
        return np.asarray(False)
    chosen = same(np.take_along_axis(x, theirs, dim), np.take_along_axis(x, ours, dim))
    return chosen.reshape(expected.shape)


def _place(scores: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(scores), np.shape(scores))))
