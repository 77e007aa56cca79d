"""The answers that a case allows for one output, as arrays and numbers that can be stored."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.oracle.bounds import elements, ties
from refflow.oracle.bounds.elements import rounded, same, worst_case_bound
from refflow.oracle.bounds.rounding import is_inexact
from refflow.oracle.bounds.truth import Truth


class Answers(NamedTuple):
    tensors: dict[str, Array]  # The keys, such as "truth" and "bound", are in docs/golden.md.
    fields: dict[str, Any]  # What the manifest says of the output, beyond its dtype and shape.


def answers(truth: Truth, label: str) -> Answers:
    dtype, expected, _ = truth.outcome.values[label]
    tensors, fields = {"truth": expected}, dict[str, Any]()
    if ranking := _ranking(truth, label):
        scores, slack, fields["index_dim"] = ranking
        tensors |= {"scores": scores} | ({"slack": slack} if slack.any() else {})
        return Answers(tensors, fields)
    with np.errstate(all="ignore"):
        bound = limit = np.full(expected.shape, np.inf)
        if truth.has_worst_case:
            bound = limit = worst_case_bound(truth, label, any_order=False)
            if is_inexact(expected) and bound.any():
                limit = np.maximum(bound, worst_case_bound(truth, label, any_order=True))
        has_noise = is_inexact(expected) and elements.has_noise_model(truth, label)
        if limits := truth.limits(label) if has_noise else None:
            tight = np.maximum(limits.elements * limits.unit, _jumps(truth, label))
            bound = np.minimum(bound, tight)
            if truth.is_narrow or not truth.has_worst_case:
                limit = np.minimum(limit, tight)
            if not (_jumps(truth, label) > limits.elements * limits.unit / 2).any():
                tensors |= {f"norm/{name}": x * limits.unit for name, x in limits.norms.items()}
                tensors |= {} if limits.octaves is None else {"octaves": limits.octaves}
                fields["noise"] = {"systematic": limits.systematic, "bias": limits.bias}
                fields["noise"]["only_suspect"] = not (truth.is_narrow or truth.case.function)
        elif not truth.has_worst_case:
            bound = limit = _jumps(truth, label)
        is_free = elements.has_no_derivative(truth, label)
        bound, limit = np.where(is_free, np.inf, bound), np.where(is_free, np.inf, limit)
        nearest = rounded(expected, dtype)
    if bound.any():
        tensors["bound"] = bound
    if (limit > bound).any():
        tensors["limit"] = limit
    stepwise = truth.stepwise.values.get(label) if is_inexact(expected) else None
    if stepwise is not None and stepwise.array.shape == expected.shape:
        also = np.where(np.isfinite(stepwise.array), nearest, stepwise.array)
        if not same(also, nearest).all():
            tensors["also"] = also
    return Answers(tensors, fields)


def _jumps(truth: Truth, label: str) -> Array:
    """Returns how far each element moves if rounding error flips a decision, such as a floor."""
    expected = truth.outcome.values[label].array
    wide = np.result_type(expected, np.float64)
    jumps = [np.abs(other.astype(wide) - expected) for other in truth.across_jumps(label)]
    return np.asarray(np.fmax.reduce([np.zeros(expected.shape), *jumps]))


def _ranking(truth: Truth, label: str) -> tuple[Array, Array, int] | None:
    """Returns `(scores, slack, dim)` for an output of indices that may have ties, or else None.

    The indices select from `scores` along `dim`. `slack` is how far each score may be off.
    """
    dtype, expected, _ = truth.outcome.values[label]
    if truth.case.ties_along is not None and expected.size and dtype == "int64":
        x = np.atleast_1d(next(iter(truth.case.inputs.values())).values)
        return x, np.zeros(()), truth.case.ties_along % x.ndim
    for number, selection in enumerate(truth.selections):
        if not selection.is_stable and ties.returned_as(selection, expected) is not None:
            lanes = selection.keys, truth.score_slack(number, selection)
            scores, slack = (np.moveaxis(each, -1, selection.dim) for each in lanes)
            return scores, slack, selection.dim
    return None
