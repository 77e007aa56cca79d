"""Decides whether one output of a case is among the answers that the case allows."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.bounds import statistics
from refflow.oracle.bounds.rounding import Arithmetic, is_inexact
from refflow.oracle.bounds.statistics import Excess
from refflow.oracle.bounds.truth import Truth, is_subnormal
from refflow.oracle.case import Judged

# Errors can cancel in one worst-case run, but hardly in several. So the runs stop after
# `_FEW_TRIALS` if every remaining error is more than `_FAR_OUT` times its bound.
_FEW_TRIALS, _FAR_OUT = 4, 1000

_FEWEST_FOR_NORMS = 64  # In float32 and float64, a smaller result has only worst-case bounds.


class Departure(NamedTuple):
    """Describes how an output exceeds its error bounds."""

    place: tuple[int, ...]  # The worst element.
    bound: float  # The bound of that element.
    is_near: bool  # Whether the leading digits are right.
    is_possible: bool  # Whether a sum in the worst order could explain it.
    wrong: Array  # The elements that are out of bounds, alone or as part of a row or tile.
    excess: Excess | None = None  # The test of the noise model that failed, if any did.


def rounded(values: Array, dtype: str) -> Array:
    """Returns the nearest values that the dtype holds."""
    stated = dtypes.BY_NAME.get(dtype)
    if stated is None or not stated.is_inexact:
        return values
    return arrays.cast(arrays.cast(np.asarray(values), stated), dtypes.widest(stated))


def same(a: Array, b: Array) -> Array:
    """Compares for equality, except that NaN is the same as NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def departure(truth: Truth, label: str, actual: Array) -> Departure | None:
    """Returns how `actual` departs from the truth, or None if rounding explains the difference."""
    dtype, expected, _ = truth.outcome.values[label]
    actual = actual.astype(expected.dtype)
    differs = np.asarray(~same(actual, rounded(expected, dtype)))
    if not differs.any():
        return None
    is_excused = _is_excused(truth, label, actual)
    if not (wrong := np.asarray(differs & ~is_excused)).any():
        return None
    if not is_inexact(expected):
        return _of_exact(truth, label, actual, wrong)
    found = _of_worst_case(truth, label, actual, wrong) if truth.has_worst_case else None
    if not has_noise_model(truth, label):
        return found
    if found:
        return None if _is_settled_by_noise(truth, label, actual, is_excused, found) else found
    # An op has many cases, so most of the noisy runs are skipped for those that clearly pass.
    if not truth.case.function and _clearly_passes(truth, label, actual, wrong, is_excused):
        return None
    if (excess := _excess(truth, label, actual, is_excused)) is None:
        return None if truth.has_worst_case else _of_exact(truth, label, actual, wrong)
    return _of_noise(truth, label, actual, excess) if excess.ratio > 1 else None


def _is_settled_by_noise(
    truth: Truth, label: str, actual: Array, is_excused: Array, found: Departure
) -> bool:
    """Whether a user's kernel is suspect only in elements whose bounds are unusually tight.

    Another algorithm, such as a convolution by FFT, may spread its errors evenly over a row. Such
    errors are accepted if they are within the row's mean bound and pass the noise model.
    """
    if not (found.is_possible and truth.case.function and actual.ndim):
        return False
    bound = worst_case_bound(truth, label, any_order=False)
    usual = np.where(np.isfinite(bound), bound, 0).mean(-1, keepdims=True)
    if not (np.abs(actual - truth.outcome.values[label].array) <= usual)[found.wrong].all():
        return False
    excess = _excess(truth, label, actual, is_excused)
    return excess is not None and excess.ratio <= 1


def has_noise_model(truth: Truth, label: str) -> bool:
    """Whether the noise model judges an output of floats."""
    if not truth.has_worst_case:
        return True
    if not truth.dataflow.roundings or truth.case.judged is Judged.FACTORS:
        return False
    if truth.profile.winograd:  # Only the worst-case model covers errors that depend on neighbours.
        return False
    return truth.is_narrow or truth.outcome.values[label].array.size >= _FEWEST_FOR_NORMS


def share_used(truth: Truth, label: str, actual: Array) -> float:
    """Returns the share of its tightest bound that an output uses, given that it passes."""
    expected = truth.outcome.values[label].array
    if not is_inexact(expected) or not expected.size:
        return 0.0
    actual = actual.astype(expected.dtype)
    is_excused = _is_excused(truth, label, actual)
    if has_noise_model(truth, label):
        excess = _excess(truth, label, actual, is_excused)
        return min(excess.ratio, 1.0) if excess else 0.0
    shares = np.abs(actual - expected) / worst_case_bound(truth, label, any_order=False)
    return min(float(np.where(np.isfinite(shares) & ~is_excused, shares, 0).max()), 1.0)


def worst_case_bound(truth: Truth, label: str, any_order: bool) -> Array:
    """Returns each element's largest distance from the truth in any worst-case run."""
    expected = truth.outcome.values[label].array
    wide = np.result_type(expected, np.float64)
    bound = np.zeros(expected.shape)
    for run in truth.worst_cases(label, any_order):
        bound = np.maximum(bound, _distance(run.astype(wide), expected.astype(wide)))
    return np.asarray(np.fmin(bound, truth.ceiling(label)) if is_inexact(expected) else bound)


def _distance(run: Array, expected: Array) -> Array:
    """Returns the absolute difference, which is infinite if only one side is finite."""
    distance = np.nan_to_num(np.abs(run - expected), nan=np.inf, posinf=np.inf)
    return np.asarray(np.where(same(run, expected), 0, distance))


def _of_worst_case(truth: Truth, label: str, actual: Array, wrong: Array) -> Departure | None:
    expected = truth.outcome.values[label].array
    wrong, bound = _outside(truth, label, actual, wrong, any_order=False)
    if not wrong.any():
        return None
    outside = wrong
    impossible, widest = _outside(truth, label, actual, wrong, any_order=True)
    if impossible.any():
        wrong, bound = impossible, widest
    elif truth.profile.any_order:
        return None
    excess = np.nan_to_num(np.abs(actual - expected) / bound, nan=np.inf, posinf=np.inf)
    index = _place(np.where(wrong, excess, -1))
    has_a_digit = abs(actual[index] - expected[index]) <= abs(expected[index]) / 10
    is_near = has_a_digit and excess[index] <= 1 / math.sqrt(truth.model.eps)
    return Departure(index, float(bound[index]), bool(is_near), not impossible.any(), outside)


def _outside(
    truth: Truth, label: str, actual: Array, wrong: Array, any_order: bool
) -> tuple[Array, Array]:
    """Returns the `wrong` elements whose error exceeds the worst-case bound, and that bound."""
    dtype, expected, _ = truth.outcome.values[label]
    error, ceiling = np.abs(actual - expected), truth.ceiling(label)
    bound = np.zeros(expected.shape)
    for trial, run in enumerate(truth.worst_cases(label, any_order), 1):
        bound = np.fmin(np.maximum(bound, _distance(run, expected)), ceiling)
        wrong = wrong & ~((error <= bound) | may_be_infinite(expected, actual, bound, dtype))
        if not wrong.any() or (
            trial >= _FEW_TRIALS and not (error <= _FAR_OUT * bound)[wrong].any()
        ):
            break
    return np.asarray(wrong), np.asarray(bound)


def may_be_infinite(expected: Array, actual: Array, bound: Array, dtype: str) -> Array:
    """Whether the bound is infinite, or allows an overflow to the infinity in `actual`."""
    furthest = rounded(expected + np.sign(actual) * bound, dtype)
    return np.asarray(np.isinf(bound) | (np.isinf(actual) & (furthest == actual)))


def _clearly_passes(
    truth: Truth, label: str, actual: Array, wrong: Array, is_excused: Array
) -> bool:
    dtype, expected, _ = truth.outcome.values[label]
    ulp = Arithmetic(dtypes.BY_NAME.get(dtype, dtypes.float64)).ulp(expected)
    if (np.abs(actual - expected) <= ulp)[wrong].all():
        return True
    limits = truth.limits(label, trials=3)
    error = _finite_error(actual, expected, is_excused)
    return limits is not None and limits.test(expected, error).ratio < 1 / 2


def _finite_error(actual: Array, expected: Array, is_excused: Array) -> Array:
    error = np.asarray(actual - expected)
    return np.asarray(np.where(np.isfinite(error) & ~is_excused, error, 0))


def _excess(truth: Truth, label: str, actual: Array, is_excused: Array) -> Excess | None:
    """Returns the noise model's tightest test, or None if the output has no noise."""
    dtype, expected, _ = truth.outcome.values[label]
    if (limits := truth.limits(label)) is None:
        return None
    bound = limits.elements * limits.unit
    if not truth.has_worst_case and not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        is_right = same(actual, rounded(expected, dtype)) | is_excused
        is_right |= may_be_infinite(expected, actual, bound, dtype)
        if (wrong := np.asarray(~is_right & ~np.isfinite(actual - expected))).any():
            return Excess(np.inf, statistics.ELEMENT, wrong, 0.0)
    error = _finite_error(actual, expected, is_excused | np.isinf(bound))
    if (excess := limits.test(expected, error)).ratio <= 1 or not truth.dataflow.has_jumps:
        return excess
    for other in truth.across_jumps(label):
        has_jumped = np.abs(other - expected) > bound / 2
        is_nearer = has_jumped & (np.abs(actual - other) < np.abs(error))
        error = np.where(is_nearer, actual - other, error)
    return limits.test(expected, error)


def _of_noise(truth: Truth, label: str, actual: Array, excess: Excess) -> Departure:
    expected, limits = truth.outcome.values[label].array, truth.limits(label)
    assert limits is not None
    error = np.where(excess.where, _distance(actual, expected), 0)
    bound = limits.elements * limits.unit
    index = _place(np.nan_to_num(error / bound, nan=0, posinf=np.inf))
    sizes = np.abs(np.where(excess.where & np.isfinite(expected), expected, 0))
    is_near = np.linalg.norm(error / limits.unit) <= np.linalg.norm(sizes / limits.unit) / 10
    # An op's case has passed its worst-case bounds by now. So in float32 or float64, the cause may
    # be a sum of similar terms, whose rounding errors do not cancel.
    is_possible = not truth.case.function and not truth.is_narrow
    return Departure(index, float(bound[index]), bool(is_near), is_possible, excess.where, excess)


def _of_exact(truth: Truth, label: str, actual: Array, wrong: Array) -> Departure | None:
    """Judges values that have no rounding noise, such as integers.

    They may still differ from the truth where rounding can change a discrete decision. A count or a
    quantized value may lie anywhere between two right answers, but an index must equal one.
    """
    dtype, low, _ = truth.outcome.values[label]
    high = low
    if truth.has_worst_case:
        runs = truth.worst_cases(label, any_order=False)
    else:
        runs = iter([*truth.noisy(label), *truth.across_jumps(label)])
    for run in runs:
        low, high = np.minimum(low, run), np.maximum(high, run)
        is_between = (actual >= low) & (actual <= high)
        is_discrete = truth.dataflow.has_indices or is_inexact(actual)
        is_same = same(actual, run) | same(actual, rounded(run, dtype))
        wrong = np.asarray(wrong & ~(is_same if is_discrete else is_between))
        if not wrong.any():
            return None
    return Departure(_place(wrong), 0.0, is_near=False, is_possible=False, wrong=wrong)


def _is_excused(truth: Truth, label: str, actual: Array) -> Array:
    """Whether each element is accepted even if it is far from the truth, as a tied index is."""
    outcome, case = truth.outcome, truth.case
    expected = outcome.values[label].array
    if not is_inexact(expected):
        is_index = case.ties_along is not None and label in outcome.results
        return _selects_an_equal(truth, expected, actual) if is_index else np.asarray(False)
    excused = has_no_derivative(truth, label)
    if not np.isfinite(actual).all() and (stepwise := truth.stepwise.values.get(label)):
        excused = excused | (~np.isfinite(actual) & same(actual, stepwise.array))
    if truth.profile.flush_to_zero:
        excused = excused | _is_flushed(truth, label, actual)
    return np.asarray(excused)


def has_no_derivative(truth: Truth, label: str) -> Array:
    """Whether an element is a gradient at a point where the function has no finite derivative."""
    outcome = truth.outcome
    if label not in outcome.gradients:
        return np.asarray(False)
    expected, result = outcome.gradients[label].array, next(iter(outcome.results.values())).array
    if truth.case.judged is Judged.POINTWISE and result.shape == expected.shape:
        return np.asarray(~np.isfinite(expected) | ~np.isfinite(result))
    return np.asarray(~np.isfinite(expected))


def _is_flushed(truth: Truth, label: str, actual: Array) -> Array:
    """Whether an element is right if subnormal inputs and results count as zeros."""
    dtype, expected, _ = truth.outcome.values[label]
    right = np.zeros(expected.shape, bool)
    if dtype in dtypes.BY_NAME:
        right |= is_subnormal(expected, dtype) & (actual == 0)
    other = truth.flushed.outcome.values.get(label) if truth.flushed else None
    if truth.flushed and other is not None and other.array.shape == actual.shape:
        found = departure(truth.flushed, label, actual)
        right |= True if found is None else ~found.wrong
    return right


def _selects_an_equal(truth: Truth, expected: Array, actual: Array) -> Array:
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
