"""Cases from a few example calls, for ops whose arguments follow no common pattern."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refflow.oracle.case import Case, Input
from refflow.oracle.cases.inputs import DTYPES, NOT_FINITE_OR_ZERO, Draw
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

Calls = Callable[[Draw], Sequence[Case]]


class _NotFinite(Draw):
    def __call__(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Input:
        return self.among([*NOT_FINITE_OR_ZERO, 2.0, 3.0, -2.5, 0.5], *shape)


def examples(
    names: str,
    valid: Calls,
    wrong: Calls = lambda draw: [],
    dtypes: Sequence[str] = DTYPES,
    finite: bool = False,
    differentiable: bool = True,
    **marks: Any,
) -> None:
    """Registers example calls for the ops in `names`.

    `valid` and `wrong` each take a `Draw` and return calls: correct ones and invalid ones. If the
    op is `differentiable`, every valid call is also run with gradients. The first valid call is
    repeated in each dtype and layout. It is also repeated with NaN and infinities, unless the op is
    defined only for `finite` values.
    """

    @cases(names, **marks)
    def generate(draw: Draw, op: str) -> Cases:
        first = varied(draw, lambda draw: valid(draw)[0], dtypes)
        for case in (*first, *with_gradients("examples", draw, lambda draw: valid(draw)[1:])):
            if case.has_gradient == ("gradient" in case.rule) and (
                differentiable or not case.has_gradient
            ):
                yield case
        if not finite:
            yield from rule("NaN, infinities and zeros", valid(_NotFinite(draw._seeds))[0])
        yield from invalid(*wrong(draw))
