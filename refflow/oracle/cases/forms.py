"""Derives cases for an op's aliases, methods, operators, in-place form and `out=`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refflow.core.dispatch.op import OPS
from refflow.core.tensor import dtypes
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Input
from refflow.oracle.cases.inputs import LONG, given
from refflow.oracle.cases.rules import PLAIN, Cases

_SAMPLE = 7  # A form that is more than an alias gets one in this many of the op's cases.


def other_forms(op: str, cases: Sequence[Case]) -> Cases:
    plain = [case for case in cases if case.rule == PLAIN]
    others = [case for case in cases if case.rule != PLAIN and case.size < LONG]
    for turn, form in enumerate(OPS[op].forms):
        is_mere_method = form.startswith("Tensor.") and not form.endswith("_")
        chosen = plain if is_mere_method else plain + others[turn % _SAMPLE :: _SAMPLE]
        # This is a reflected operator, as in `2 - x`.
        if form.replace("__r", "__", 1) in OPS[op].forms.keys() - {form}:
            chosen = [case for case in others if len(case.inputs) == 1][turn % 3 :: 3]
        if form != op:
            yield from (case.but(form=form) for case in chosen if _fits(form, case))
    if OPS[op].out:
        yield from filter(None, map(_with_out, plain))


def _fits(form: str, case: Case) -> bool:
    first = case.args[0] if case.args else None
    if not isinstance(first, Input):
        return not form.startswith("Tensor.")
    is_operator = form.endswith("__")
    if is_operator and (case.kwargs or len(case.args) > 2):
        return False
    writes = form.startswith("Tensor.__i") if is_operator else form.endswith("_")
    is_expanded = first.view is not None and first.view.method == "expand"
    return not (writes and (case.has_gradient or is_expanded))


def _with_out(case: Case) -> Case | None:
    results = Truth(case).outcome.results.values()
    if not results or any(each.dtype not in dtypes.BY_NAME for each in results):
        return None
    outs = tuple(given(np.ones(each.array.shape), each.dtype) for each in results)
    out = outs[0] if len(outs) == 1 else outs
    return case.but(kwargs={**case.kwargs, "out": out}, rule="out=")
