"""Cases for an op's JVP and its second derivative, made from its cases with gradients."""

from __future__ import annotations

from collections.abc import Sequence

from refflow.oracle.case import Case, Derivative, Judged
from refflow.oracle.cases.rules import Cases


def higher_derivatives(cases: Sequence[Case]) -> Cases:
    """Repeats each plain float32 or float64 gradient case as a JVP and as a second derivative."""
    for case in filter(_is_plain_gradient, cases):
        for derivative in (Derivative.JVP, Derivative.HVP):
            yield case.but(derivative=derivative, rule=derivative.value)


def _is_plain_gradient(case: Case) -> bool:
    inputs = case.inputs.values()
    return (
        (case.rule, case.form) == ("gradient", case.op)
        and case.judged in (Judged.VALUES, Judged.POINTWISE)
        and {x.dtype for x in inputs if x.requires_grad} in ({"float32"}, {"float64"})
        and not any(x.view for x in inputs)
    )
