"""One plan for all calls that differ only in their numbers, as `p.add_(grad, alpha=-lr)` does.

A plan holds a call's numbers as constants, so a number that keeps changing would be planned again
and again. Some ops treat all ordinary numbers alike. Such an op is traced twice with made-up ones:
the constants that follow them become inputs of the plan, and all else must turn out the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from refflow.core import arrays, dtypes, plan, scalars
from refflow.core.capturing import CONSTANT
from refflow.core.host import host_backend
from refflow.core.layout import Layout
from refflow.core.replay import Traced, replayer
from refflow.core.tensor import Tensor

_PATIENCE = 4  # so many numbers get plans of their own, which are a little quicker
_LARGEST = dtypes.finfo(dtypes.float16).max
_MADE_UP = (3, 5, 7), (11, 13, 17)  # every dtype holds them


def _is_ordinary(argument: Any) -> bool:
    """No op may skip a step for it, as for 0 and 1, and it overflows no float."""
    return type(argument) in (int, float) and 0 < abs(argument) <= _LARGEST and abs(argument) != 1


class SharedPlans:
    def __init__(self, body: plan.Plan) -> None:
        self.body = body
        self.known = plan.new_cache()  # how many numbers were seen; then a plan, or None

    def plan(self, args: Sequence[Any], kwargs: dict[str, Any]) -> plan.Plan | None:
        given, tensors = [*args, *kwargs.values()], list[Tensor]()
        places = [at for at, each in enumerate(given) if _is_ordinary(each)]
        if not 0 < len(places) <= len(_MADE_UP[0]):
            return None
        numbers = [given[at] for at in places]
        for at in places:
            given[at] = type(given[at]).__name__, at
        key = plan.context(), tuple(kwargs), plan.describe(given, tensors)
        found = self.known.get(key, 0)
        if type(found) is int:
            is_due = found >= _PATIENCE
            found = self._shared(args, kwargs, places, tensors) if is_due else found + 1
            plan.remember(self.known, key, found)
        return partial(found, numbers) if callable(found) else None

    def _shared(
        self, args: Sequence[Any], kwargs: dict[str, Any], places: list[int], tensors: list[Tensor]
    ) -> Callable[..., Any] | None:
        small = [x for x in tensors if not x.dtype.is_inexact and x.itemsize < 4]
        if not tensors or any(x is tensors[0] or x.dtype is not dtypes.bool for x in small):
            return None  # a number may not fit; but a bool that comes later is only a mask
        traces = []
        for made_up in _MADE_UP:
            given = [*args, *kwargs.values()]
            for at, number in zip(places, made_up, strict=False):
                given[at] = type(given[at])(number)
            keywords = dict(zip(kwargs, given[len(args) :], strict=True))
            try:
                traces.append(plan.traced(self.body, given[: len(args)], keywords, tensors))
            except Exception:  # the call is wrong, and the error must name its own numbers
                return None
        first, second = traces
        if not first or not second or (variables := _variables(first, second)) is None:
            return None
        replay = replayer(first, list(variables))
        makers = list(variables.values())

        def run(numbers: Sequence[Any], *tensors: Tensor) -> Any:
            return replay(*tensors, *[make(sign * numbers[at]) for at, sign, make in makers])

        return run


def _variables(first: Traced, second: Traced) -> dict[int, tuple[int, int, Any]] | None:
    """By register: which number is in it, with which sign, and what makes a tensor of that."""
    if first.trace.instructions != second.trace.instructions or first.kept != second.kept:
        return None
    found = {}
    for register, (a, b) in enumerate(
        zip(first.trace.registers, second.trace.registers, strict=True)
    ):
        if a is None or b is None or (values := [a.tolist(), b.tolist()])[0] == values[1]:
            continue
        for at, pair in enumerate(zip(*_MADE_UP, strict=True)):
            for sign in (1, -1):
                if values == [sign * each for each in pair]:
                    found[register] = at, sign, _maker(a._layout)
        if register not in found:
            return None
    return found


def _maker(layout: Layout) -> Callable[[Any], Tensor]:
    allocate = host_backend().allocator(layout)
    pack = scalars.WRITERS.get(layout.dtype)
    is_whole = not layout.dtype.is_inexact

    def make(number: Any) -> Tensor:
        made = allocate()
        made._storage.mark = CONSTANT
        if pack:
            pack(made._storage.bytes, 0, int(number) if is_whole else number)
        else:
            arrays.write(made, np.asarray(number))
        return made

    return make
