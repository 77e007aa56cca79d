"""Ranks failures by the harm that they would do to a program."""

from __future__ import annotations

from enum import StrEnum

import numpy as np

from refflow.core.tensor import dtypes
from refflow.oracle.bounds.judge import Mismatch, Verdict
from refflow.oracle.case import Case


class Harm(StrEnum):
    """The kinds of harm, from the worst to the least."""

    CRASH = "crash or hang"
    WRONG = "wrong number"
    NOT_FINITE = "NaN or infinity mishandled"
    SMALL = "small error"
    RANGE = "overflow or underflow"
    API = "difference of API"

    @property
    def rank(self) -> int:
        return list(Harm).index(self)


_OF_VALUES = (Verdict.WRONG_VALUE, Verdict.WRONG_GRADIENT, Verdict.INACCURATE, Verdict.SUSPECT)
# A number is near overflow or underflow if its exponent exceeds this fraction of the dtype's
# largest or smallest exponent in magnitude.
_EDGE = 0.75


def harm_of(case: Case, mismatch: Mismatch) -> Harm:
    if mismatch.verdict in (Verdict.CRASH, Verdict.HANG):
        return Harm.CRASH
    if mismatch.verdict not in _OF_VALUES or mismatch.shown.endswith(".dtype"):
        return Harm.API
    is_near = mismatch.verdict in (Verdict.INACCURATE, Verdict.SUSPECT)
    if mismatch.element is None:
        return Harm.SMALL if is_near else Harm.WRONG
    name, expected, actual = mismatch.element
    is_extreme = "tiny and huge" in case.rule or "integer limits" in case.rule
    dtype = dtypes.BY_NAME.get(name, dtypes.float64)
    is_finite = np.isfinite(expected) and np.isfinite(actual)
    if not (is_finite and dtype.is_inexact):
        if not all(np.isfinite(x.base).all() for x in case.inputs.values()):
            return Harm.NOT_FINITE
        return Harm.RANGE if is_extreme else Harm.WRONG
    limits, sizes = dtypes.finfo(dtype), np.abs([expected, actual])
    if sizes.max() < limits.tiny**_EDGE:
        return Harm.RANGE
    if np.sign(expected.real) * np.sign(actual.real) < 0 and not is_near:
        return Harm.WRONG
    if is_extreme and (sizes.max() > limits.max**_EDGE or not actual):
        return Harm.RANGE
    is_slight = abs(actual - expected) < max(limits.eps, dtypes.finfo(dtypes.float32).eps)
    return Harm.SMALL if is_near or is_slight else Harm.WRONG
