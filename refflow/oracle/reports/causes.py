"""Describes what failing cases have in common, in words that hold for any op."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from refflow.core.tensor import dtypes
from refflow.oracle.bounds.judge import Mismatch, Verdict
from refflow.oracle.case import Case
from refflow.oracle.running.trial import main_dtype

_OF_VALUES = (Verdict.WRONG_VALUE, Verdict.WRONG_GRADIENT, Verdict.INACCURATE, Verdict.SUSPECT)
_NARROW = ("float16", "bfloat16", "complex32")
_LONG = 256  # bfloat16 cannot count beyond this many elements.

_CALLEE = re.compile(r"^[\w.]+\(\):? ")
_PARTICULARS = re.compile(
    r"[(\[][-\d, ]*[)\]]|'[^' ]*'|\"[^\" ]*\"|(?:\b[a-z]+|-)?\d[\w.]*|\bbool\b|\w+(?:Tensor|Type)\b"
)


def cause(case: Case, mismatch: Mismatch) -> str:
    """Returns a failure's likely cause, or an empty string if nothing stands out."""
    verdict = mismatch.verdict
    if verdict is Verdict.WRONG_DTYPE:
        return _of_dtypes(case)
    if verdict is Verdict.MISSING_ERROR:
        return f"accepts what PyTorch refuses: {_generalized(mismatch.expected.partition(': ')[2])}"
    if verdict is Verdict.UNEXPECTED_ERROR:
        kind, _, message = mismatch.actual.partition(": ")
        return f"raises {kind}: {_generalized(message)}"
    if verdict is Verdict.CONVENTION:
        return "computes what PyTorch does not implement"
    if verdict in _OF_VALUES and mismatch.place is not None:
        return _of_values(case, mismatch)
    return ""


def pattern(failures: Sequence[Case], smallest: Case) -> str:
    """Describes what the failing cases have in common, or returns an empty string.

    `smallest` is the shrunk case. A finding gets this description when `cause` finds none.
    """
    cases = [*failures, smallest]
    if all(any(x.view for x in case.inputs.values()) for case in cases):
        return "on inputs that are not contiguous"
    if all(any(not x.values.size for x in case.inputs.values()) for case in cases):
        return "on empty inputs"
    if all(case.inputs and all(not x.base.ndim for x in case.inputs.values()) for case in cases):
        return "on 0-d inputs"
    if all(main_dtype(case) in _NARROW for case in cases):
        is_long = all(case.size > _LONG for case in cases)
        return f"on {'long inputs of ' * is_long}16-bit floats"
    rules = {case.rule for case in failures}
    return f"under the rule “{rules.pop()}”" if len(rules) == 1 else ""


def _generalized(message: str) -> str:
    """Returns a message without the names, sizes and dtypes that differ between cases."""
    return _PARTICULARS.sub("…", _CALLEE.sub("", message))


def _of_dtypes(case: Case) -> str:
    if len(case.dtypes) > 1:
        return "tensors of different dtypes promote by another rule"
    if not case.dtypes:
        return "the default dtype differs"
    return f"{_kind(case.dtypes[0])} give another dtype"


def _kind(name: str) -> str:
    dtype = dtypes.BY_NAME[name]
    if dtype.is_inexact:
        return "complex numbers" if dtype.is_complex else "floats"
    return "integers and bools"


def _of_values(case: Case, mismatch: Mismatch) -> str:
    expected, actual = mismatch.expected.partition(" ±")[0], mismatch.actual
    if "nan" in expected and "nan" not in actual:
        return "a NaN is lost"
    if "nan" in actual and "nan" not in expected:
        return "NaN in place of a number"
    if "inf" in actual and "inf" not in expected:
        return "infinity in place of a finite number"
    if "inf" in expected and "inf" not in actual:
        return "an infinity is lost"
    if case.inputs and not any(
        np.issubdtype(x.base.dtype, np.inexact) for x in case.inputs.values()
    ):
        return "on integers and bools"
    return ""
