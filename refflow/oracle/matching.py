"""One result against one reference function, within the bounds that the function itself implies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refflow.core import random
from refflow.core.dispatch.primitive_modes import without_primitive_modes
from refflow.core.trees import tree_map
from refflow.oracle import conversion
from refflow.oracle.bounds.elements import departure
from refflow.oracle.bounds.judge import Verdict, judge
from refflow.oracle.bounds.rounding import IEEE, Profile
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Input
from refflow.oracle.outcome import Outcome, Value
from refflow.oracle.reports import patterns, source
from refflow.oracle.targets.target import leaves
from refflow.transforms import autocast


def assert_matches(
    result: Any, reference: Callable[..., Any], *inputs: Any, profile: Profile = IEEE, **kwargs: Any
) -> None:
    """Asserts that `result` is `reference(*inputs, **kwargs)`, as nearly as rounding allows.

    `reference` is any function written in refflow's ops, and gets its arrays as tensors. Arrays may
    be NumPy's, PyTorch's or refflow's, or have DLPack; for several results, give a tuple. The dtype
    and shape must be equal. `profile` declares the shortcuts that the kernel takes.
    """
    __tracebackhide__ = True
    if not callable(reference):
        raise TypeError(f"assert_matches(): reference must be a function, not {type(reference)}")
    made: dict[int, Input] = {}

    def convert(argument: Any) -> Any:
        if not conversion.is_array(argument):
            return argument
        return made.setdefault(id(argument), conversion.as_input(argument))

    args, keywords = tree_map(convert, (inputs, kwargs))
    if complaint := mismatch(Case(args, keywords, function=reference), result, profile):
        raise AssertionError(complaint)


def mismatch(case: Case, result: Any, profile: Profile = IEEE) -> str | None:
    """What is wrong with `result` as the answer to a case, if anything is."""
    with without_primitive_modes(), autocast.using(()), random.fork_rng():
        truth = Truth(case, profile=profile)
        if truth.outcome.raised:
            raise ValueError(f"the reference itself raises {truth.outcome.raised}")
        labels = list(truth.outcome.results)
        given = [conversion.as_input(each) for _, each in leaves("result", result)]
        if len(labels) != len(given):
            return f"expected {len(labels)} results, but got {len(given)}"
        values = [Value(each.dtype, each.base, {}) for each in given]
        for at, expected in enumerate(truth.outcome.results.values()):
            if not expected.is_tensor:  # a Python number has no dtype to compare
                values[at] = values[at]._replace(dtype=expected.dtype)
        actual = Outcome(dict(zip(labels, values, strict=True)), truth.outcome.inputs)
        return _explained(truth, actual)


def _explained(truth: Truth, actual: Outcome) -> str | None:
    found = judge(truth, actual)
    if found is None or not found.verdict.is_fault:
        return None
    if found.verdict not in (Verdict.WRONG_VALUE, Verdict.INACCURATE) or found.place is None:
        return f"{found.verdict}: expected {found.expected}, but got {found.actual}"
    for label, value in actual.results.items():
        with np.errstate(all="ignore"):
            worst = departure(truth, label, value.array)
        if worst and not worst.is_possible:
            expected = truth.outcome.results[label].array
            given, true = value.array[worst.place], expected[worst.place]
            place = f"{label}{list(worst.place)}" if worst.place else label
            lines = [f"{found.verdict}: the worst element is {place}"]
            lines += [f"got {source.shortest(np.asarray(given))}, but the truth is {true}"]
            if worst.bound:
                error = abs(given - true)
                share = f"{error / worst.bound:.3g} times its bound of {worst.bound:.3g}"
                lines += [f"its error of {error:.3g} is {share}"]
            return "\n  ".join(lines + patterns.describe(worst.wrong, value.array, expected))
    return f"{found.verdict}: expected {found.expected}, but got {found.actual}"
