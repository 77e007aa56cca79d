"""Finds the first way in which a target's outcome differs from the truth."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from refflow.oracle.bounds import factors, statistics
from refflow.oracle.bounds.elements import Departure, departure, rounded
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Derivative, Judged, carrier
from refflow.oracle.outcome import Outcome, Raised, Value
from refflow.oracle.reports import source


class Verdict(StrEnum):
    """The ways in which a case can fail, from the most serious to the least."""

    CRASH = "crash"
    HANG = "hang"
    WRONG_VALUE = "wrong value"
    WRONG_GRADIENT = "wrong gradient"
    INACCURATE = "inaccurate"
    WRONG_SHAPE = "wrong shape"
    WRONG_DTYPE = "wrong dtype"
    MISSING_ERROR = "missing error"
    UNEXPECTED_ERROR = "unexpected error"
    WRONG_LAYOUT = "wrong layout"  # A strict check found other strides, aliasing or versions.
    WRONG_ERROR = "wrong error"  # A strict check found another exception class.
    SUSPECT = "suspect"
    CONVENTION = "convention"
    UNSUPPORTED = "unsupported"

    @property
    def is_fault(self) -> bool:
        return self not in (Verdict.SUSPECT, Verdict.CONVENTION, Verdict.UNSUPPORTED)


class Mismatch(NamedTuple):
    verdict: Verdict
    expected: str
    actual: str
    shown: str = "result"  # An expression whose value is `actual`.
    symptom: str = ""  # This tells apart the likely causes of one verdict.
    place: tuple[int, ...] | None = None  # The index of the element that is wrong.
    # That element's dtype, true value and actual value.
    element: tuple[str, complex, complex] | None = None


def judge(truth: Truth, actual: Outcome, strict: bool = False) -> Mismatch | None:
    """Returns the mismatch, if any. `strict` adds strides, aliasing and exception classes."""
    expected = truth.outcome
    if actual.unsupported:
        return Mismatch(Verdict.UNSUPPORTED, "", actual.unsupported)
    is_higher = truth.case.derivative is not Derivative.GRADIENT
    if is_higher and actual.raised and actual.raised.is_not_implemented:
        return Mismatch(Verdict.UNSUPPORTED, "", str(actual.raised))
    if expected.raised or actual.raised:
        return _of_errors(expected.raised, actual.raised, strict)
    with np.errstate(all="ignore"):
        found = list(_mismatches(truth, actual, strict))
    return next((each for each in found if each.verdict.is_fault), found[0] if found else None)


def _of_errors(expected: Raised | None, actual: Raised | None, strict: bool) -> Mismatch | None:
    if expected is None:
        assert actual is not None
        if actual.is_not_implemented:
            return Mismatch(Verdict.UNSUPPORTED, "", str(actual))
        return Mismatch(
            Verdict.UNEXPECTED_ERROR, "no error", str(actual), symptom=actual.classes[0]
        )
    if actual is None:
        # If PyTorch has merely not implemented the call, computing it is not a fault.
        is_extension = expected.is_not_implemented and not strict
        verdict = Verdict.CONVENTION if is_extension else Verdict.MISSING_ERROR
        return Mismatch(verdict, str(expected), "no error")
    # An `except` clause for the target's exception must also catch the reference's.
    if strict and actual.classes[0].lstrip("_") not in expected.classes:
        return Mismatch(Verdict.WRONG_ERROR, str(expected), str(actual), symptom=actual.classes[0])
    return None


def _mismatches(truth: Truth, actual: Outcome, strict: bool) -> Iterator[Mismatch]:
    """Yields mismatches up to the first fault, since a wrong result explains a wrong gradient."""
    expected = truth.outcome
    if expected.results.keys() != actual.results.keys():
        wanted, found = (", ".join(each.results) or "nothing" for each in (expected, actual))
        yield Mismatch(Verdict.WRONG_SHAPE, wanted, found, symptom="count")
        return
    given = _with_zero_gradients(truth, actual)
    against = dict.fromkeys(() if truth.case.judged is Judged.LAYOUT else expected.values, truth)
    if truth.case.judged is Judged.FACTORS:
        if mismatch := _of_factors(truth, actual):
            yield mismatch
            return
        against = _besides_factors(truth, actual)
    for label, value in expected.values.items():
        is_gradient = label in expected.gradients
        mismatch = _of_meta(label, value, given[label])
        if not mismatch and label in against:
            mismatch = _of_values(against[label], label, given[label])
        if not mismatch and strict and not _is_left_undefined(truth):
            mismatch = _of_details(label, value.details, given[label].details)
        if mismatch and mismatch.verdict.is_fault:
            yield mismatch._replace(verdict=Verdict.WRONG_GRADIENT) if is_gradient else mismatch
            return
        if mismatch:
            yield mismatch


def _of_factors(truth: Truth, actual: Outcome) -> Mismatch | None:
    for label, value in truth.outcome.results.items():
        if mismatch := _of_meta(label, value, actual.results[label]):
            return mismatch
    results = [value.array for value in actual.results.values()]
    for name, result in zip(_outs(truth.case), results, strict=False):
        if not np.array_equal(actual.inputs[name].array, result, equal_nan=True):
            return Mismatch(Verdict.WRONG_VALUE, "the result", "other values", name, "out")
    if (claim := factors.broken_claim(truth.case, results, truth.model)) is None:
        return None
    if not claim.bound:
        return Mismatch(Verdict.WRONG_VALUE, claim.text, "that is not so")
    is_near = claim.error <= claim.bound / math.sqrt(truth.model.eps)
    verdict = Verdict.INACCURATE if is_near else Verdict.WRONG_VALUE
    return Mismatch(verdict, f"{claim.text} ± {claim.bound:.2g}", f"off by {claim.error:.2g}")


def _outs(case: Case) -> list[str]:
    out = case.kwargs.get("out", ())
    names = {each: name for name, each in case.inputs.items()}
    return [names[each] for each in (out if isinstance(out, tuple) else [out])]


def _besides_factors(truth: Truth, actual: Outcome) -> dict[str, Truth]:
    """Returns the outputs of a factorisation that are unique, each with its truth."""
    expected, outs = truth.outcome, _outs(truth.case)
    batch = truth.case.args[0].values.shape[:-2]
    infos = [
        label
        for label, value in expected.results.items()
        if value.dtype == "int32" and value.array.shape == batch
    ]
    against = dict.fromkeys([*infos, *(expected.inputs.keys() - outs)], truth)
    if expected.gradients and (alike := _with_same_choices(truth, actual, batch)):
        against |= dict.fromkeys(expected.gradients, alike)
    return against


def _with_same_choices(truth: Truth, actual: Outcome, batch: tuple[int, ...]) -> Truth | None:
    """Returns the truth with the target's signs and order, on which the gradient depends.

    Returns None if the factors still differ, for example in their pivots, since their gradients
    then cannot be compared.
    """
    label, ours = next(iter(truth.outcome.results.items()))
    theirs = actual.results[label].array
    if not theirs.size:
        return truth
    rows = (*batch, -1, theirs.shape[-1])
    C = factors.choices(
        ours.array.reshape(rows), theirs.reshape(rows), theirs.ndim > len(batch) + 1
    )
    if departure(truth, label, (theirs.reshape(rows) @ C.mT).reshape(theirs.shape)):
        return None
    return truth if (np.eye(C.shape[-1]) == C).all() else Truth(truth.case, False, C, truth.profile)


def _is_left_undefined(truth: Truth) -> bool:
    """Whether the op leaves `out` uninitialized, so that its version may or may not increase."""
    return truth.case.judged is Judged.LAYOUT and "out" in truth.case.kwargs


def _with_zero_gradients(truth: Truth, actual: Outcome) -> dict[str, Value]:
    """Returns the target's values, with zeros in place of each gradient that is None."""
    absent = {
        label: Value(value.dtype, np.zeros_like(value.array), {"absent": True})
        for label, value in truth.outcome.gradients.items()
        if label not in actual.values
    }
    return absent | actual.values


def _of_meta(label: str, expected: Value, actual: Value) -> Mismatch | None:
    if expected.array.shape != actual.array.shape:
        shapes = str(expected.array.shape), str(actual.array.shape)
        return Mismatch(Verdict.WRONG_SHAPE, *shapes, f"tuple(np.shape({label}))")
    if expected.dtype != actual.dtype:
        shown = f"{label}.dtype" if actual.is_tensor else f"repr({label})"
        return Mismatch(Verdict.WRONG_DTYPE, expected.dtype, actual.dtype, shown)
    return None


def _of_values(truth: Truth, label: str, actual: Value) -> Mismatch | None:
    if (found := departure(truth, label, actual.array)) is None:
        return None
    exact = rounded(truth.outcome.values[label].array[found.place], actual.dtype)
    wanted, given = np.asarray(exact), np.asarray(actual.array[found.place])
    shown = f"{label}{list(found.place)}" if found.place else label
    if actual.is_tensor:
        wanted, shown = wanted.astype(carrier(actual.dtype)), f"{shown}.item()"
    margin = f" ± {found.bound:.2g}" if found.bound and np.isfinite(wanted) else ""
    expected = f"{source.shortest(wanted)}{margin}"
    if "absent" in actual.details:
        return Mismatch(Verdict.WRONG_GRADIENT, f"a gradient that holds {expected}", "None", label)
    if found.excess and found.excess.test != statistics.ELEMENT:
        expected = f"{source.shortest(wanted)} ({found.excess.describe(label)})"
    return Mismatch(
        verdict_of(found),
        expected,
        str(source.shortest(given)),
        shown,
        symptom="" if np.isfinite(wanted) and np.isfinite(given) else "not finite",
        place=found.place,
        element=(actual.dtype, complex(wanted), complex(given)),
    )


def verdict_of(found: Departure) -> Verdict:
    if found.is_possible:
        return Verdict.SUSPECT
    return Verdict.INACCURATE if found.is_near else Verdict.WRONG_VALUE


def _of_details(
    label: str, expected: Mapping[str, Any], actual: Mapping[str, Any]
) -> Mismatch | None:
    for name in expected:
        if name in actual and expected[name] != actual[name]:
            wanted, found = (f"{name}: {each[name]}" for each in (expected, actual))
            return Mismatch(Verdict.WRONG_LAYOUT, wanted, found, f"{label}.stride()", name)
    return None
