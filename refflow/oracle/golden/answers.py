"""The answers that a case allows for one output, as arrays that can be stored."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.oracle.bounds.elements import rounded, same
from refflow.oracle.bounds.rounding import is_inexact
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Judged


class Answers(NamedTuple):
    """The fields that are None are not stored."""

    truth: Array
    bound: Array | None  # how far an element may be from the truth; infinite where it is free
    limit: Array | None  # how far a sum in the worst order could be
    also: Array | None  # what comes of an intermediate that overflows, which is as good


def answers(truth: Truth, label: str) -> Answers:
    dtype, expected, _ = truth.outcome.values[label]
    with np.errstate(all="ignore"):
        bound = np.where(_is_free(truth, label), np.inf, _reach(truth, label, any_order=False))
        if not is_inexact(expected):
            return Answers(expected, bound if bound.any() else None, None, None)
        limit = np.maximum(bound, _reach(truth, label, any_order=True)) if bound.any() else bound
        nearest = rounded(expected, dtype)
    stepwise = truth.stepwise.values.get(label)
    also = nearest
    if stepwise is not None and stepwise.array.shape == expected.shape:
        also = np.where(np.isfinite(stepwise.array), nearest, stepwise.array)
    return Answers(
        expected,
        bound if bound.any() else None,
        limit if (limit > bound).any() else None,
        None if same(also, nearest).all() else also,
    )


def _reach(truth: Truth, label: str, any_order: bool) -> Array:
    """The furthest of all the disturbed runs."""
    expected = truth.outcome.values[label].array
    wide = np.result_type(expected, np.float64)
    reach = np.zeros(expected.shape)
    for disturbed in truth.disturbed(label, any_order):
        distance = np.abs(disturbed.astype(wide) - expected.astype(wide))
        distance = np.nan_to_num(distance, nan=np.inf, posinf=np.inf)
        reach = np.maximum(reach, np.where(same(disturbed, expected), 0, distance))
    return np.asarray(np.fmin(reach, truth.ceiling(label)) if is_inexact(expected) else reach)


def _is_free(truth: Truth, label: str) -> Array:
    outcome, case = truth.outcome, truth.case
    expected = outcome.values[label].array
    free = np.zeros(expected.shape, bool)
    if label in outcome.gradients:  # there is no derivative to be right about
        free |= ~np.isfinite(expected)
        result = next(iter(outcome.results.values())).array
        if case.judged is Judged.POINTWISE and result.shape == expected.shape:
            free |= ~np.isfinite(result)
    elif case.ties_along is not None and expected.size and outcome.values[label].dtype == "int64":
        x = np.atleast_1d(next(iter(case.inputs.values())).values)
        dim = case.ties_along % x.ndim
        indices = expected.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
        free |= np.take_along_axis(_is_tied(x, dim), indices, dim).reshape(expected.shape)
    return free


def _is_tied(x: Array, dim: int) -> Array:
    order = np.argsort(x, dim)
    lanes = np.moveaxis(np.take_along_axis(x, order, dim), dim, -1)
    tied = np.zeros(lanes.shape, bool)
    tied[..., 1:] = same(lanes[..., 1:], lanes[..., :-1])
    tied[..., :-1] |= tied[..., 1:].copy()
    return np.take_along_axis(np.moveaxis(tied, -1, dim), np.argsort(order, dim), dim)
