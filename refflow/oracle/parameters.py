"""An op's generated cases, in the form that a test of one kernel needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow.core.dispatch.op import OPS
from refflow.core.tensor import dtypes
from refflow.core.trees import tree_map
from refflow.oracle import conversion, matching
from refflow.oracle.bounds.rounding import IEEE, Profile
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Input, Judged, Named
from refflow.oracle.cases import cases_of, select


class OpCase:
    """One valid call of an op. `args` and `kwargs` are PyTorch's, with NumPy arrays and dtypes."""

    def __init__(self, case: Case) -> None:
        self._case, self.op, self.rule = case, case.op, case.rule

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(tree_map(_in_numpy, self._case.args))

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(tree_map(_in_numpy, dict(self._case.kwargs)))

    def assert_matches(self, result: Any, profile: Profile = IEEE) -> float:
        """Does what `oracle.assert_matches` does, with the op itself as the reference.

        Wide bounds never make the check inconclusive here, because the true result of an edge case
        may be almost zero.
        """
        __tracebackhide__ = True
        return matching.enforce(matching.Expected(self._case, profile).judge(result), str(self))

    def __repr__(self) -> str:
        inputs = [f"{x.dtype}{list(x.values.shape)}" for x in self._case.inputs.values()]
        return " ".join([f"{self.op}: {self.rule}", *inputs])


def _in_numpy(argument: Any) -> Any:
    if isinstance(argument, Named):
        known = dtypes.BY_NAME.get(argument.name)
        return known.numpy if known else argument.name
    return conversion.as_numpy(argument) if isinstance(argument, Input) else argument


def op_cases(
    op: str, dtypes: Sequence[str] | None = None, rules: Sequence[str] | None = None, seed: int = 0
) -> list[OpCase]:
    """Returns the valid calls of the ops that a glob matches, without gradients or `out=`.

    `dtypes` keeps only the calls whose first input has one of those dtypes. `rules` keeps only the
    calls that one of those rules generated.
    """
    return [
        OpCase(case)
        for name in ([op] if op in OPS else select([op]))
        for case in cases_of(name, seed)
        if case.form == case.op
        and not case.has_gradient
        and "out" not in case.kwargs
        and case.judged is not Judged.SEEDED
        and (dtypes is None or set(case.dtypes[:1]) <= set(dtypes))
        and (rules is None or set(case.rule.split(", ")) & set(rules))
        and not Truth(case).outcome.raised
    ]
