"""The record of one case that a target has run."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from refflow.oracle.bounds.judge import Mismatch
from refflow.oracle.case import Case
from refflow.oracle.outcome import Outcome

NO_TENSORS = "none"


class Trial(NamedTuple):
    case: Case
    expected: Outcome
    actual: Outcome
    mismatch: Mismatch | None  # It is None if the case passed.


def main_dtype(case: Case) -> str:
    """Returns the dtype of a case's data, as opposed to that of an index or a mask."""
    inputs = case.inputs.values()
    inexact = (x.dtype for x in inputs if np.issubdtype(x.base.dtype, np.inexact))
    return next(inexact, next((x.dtype for x in inputs), NO_TENSORS))
