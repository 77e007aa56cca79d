"""Writes a mismatch as a program that reproduces it, and as a one-line summary."""

from __future__ import annotations

import re

import numpy as np

from refflow.oracle.bounds.judge import Mismatch, Verdict
from refflow.oracle.case import Case, Input, Named, cotangent
from refflow.oracle.outcome import Outcome
from refflow.oracle.reports import source
from refflow.oracle.reports.escaping import one_line

_FEW = 4  # A summary shows the values of an input with at most this many elements.


def differentiated(truth: Outcome) -> tuple[str, Input] | None:
    """Returns the label of the result that a repro differentiates, and that result's gradient."""
    for label, value in truth.results.items() if truth.gradients else ():
        if value.array.dtype.kind in "fc":
            return label, cotangent(value.array.shape, value.dtype)
    return None


def program(listing: source.Listing, mismatch: Mismatch) -> str:
    """Returns a program that runs the lines of `listing` and then prints what is wrong."""
    lines = listing.lines
    if listing.force and mismatch.shown == "result" and mismatch.place is None:
        lines = [*lines, listing.force]
    if mismatch.verdict in (Verdict.UNEXPECTED_ERROR, Verdict.WRONG_ERROR):
        call = next(at for at, line in enumerate(lines) if line.startswith("result = "))
        guarded = ["try:", *(f"    {line}" for line in lines[call:])]
        lines = [*lines[:call], *guarded, "except Exception as error:", "    print(repr(error))"]
    else:
        # `backward` raises if the result does not require grad.
        if mismatch.actual == "None" and ".backward(" in lines[-1]:
            result = lines[-1].partition(".backward")[0]
            lines = [*lines[:-1], f"if {result}.requires_grad:", f"    {lines[-1]}"]
        lines = [*lines, f"print({_shown(listing, mismatch)})"]
    comments = f"# expected: {mismatch.expected}", f"# actual: {mismatch.actual}"
    return "\n".join([*lines, *map(one_line, comments), ""])


def _shown(listing: source.Listing, mismatch: Mismatch) -> str:
    """Returns the expression for what is wrong, in the target's own terms."""
    shown = re.sub(r"(\w+)\.grad\b", lambda found: listing.grad.format(x=found[1]), mismatch.shown)
    element = f"{list(mismatch.place) if mismatch.place else ''}.item()"
    if not shown.endswith(element):
        return shown
    return listing.values.format(x=shown.removesuffix(element)) + element


def summary(case: Case, mismatch: Mismatch) -> str:
    """Returns a line such as `sum(float16[4099, 2], 0)`. A few values are shown if they matter."""

    def spell(item: Input | Named) -> str:
        if isinstance(item, Named):
            return item.name
        if mismatch.place is not None and 0 < item.values.size <= _FEW:
            return f"{item.dtype}({source.shortest(item.values)})"
        if mismatch.place is not None and np.unique(item.values).size == 1:
            return f"{item.dtype}{list(item.values.shape)} of {item.values.flat[0]}"
        return f"{item.dtype}{list(item.values.shape)}"

    callee = case.via if case.function else case.form
    return f"{callee}({source.arguments(case.args, case.kwargs, spell)})"
