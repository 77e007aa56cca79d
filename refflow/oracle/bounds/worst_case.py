"""An error model that moves the result of every step by as much as its own bound allows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from refflow.core.dispatch import reference
from refflow.core.dispatch.primitive import Rounding
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.bounds import rounding
from refflow.oracle.bounds.exact import ErrorModel, Step
from refflow.oracle.bounds.rounding import Arithmetic

StepBounds = dict[tuple[int, Hashable], list[Array]]


class WorstCase(ErrorModel):
    """Trial 0 moves every result up, trial 1 moves it down, and the others choose at random.

    No step is taken to be more precise than `model`. The steps' bounds hardly differ between
    trials, so the trials share them through `known`.
    """

    def __init__(self, model: Arithmetic, trial: int, known: StepBounds) -> None:
        self._model, self._trial, self._known = model, trial, known
        self._random = np.random.default_rng(trial)

    def compute(self, step: Step) -> list[Array]:
        outputs, key = step.evaluate(step.inputs), (step.number, step.call.key())
        if key not in self._known:
            own = self._model._replace(stored=step.call.results[0].dtype)
            model = max(own, self._model, key=lambda each: each.eps)
            self._known[key] = rounding.bounds(
                step.call, step.evaluate, step.inputs, outputs, model
            )
        return list(map(self._moved, outputs, self._known[key]))

    def cast(self, values: Array, dtype: dtypes.dtype) -> Array:
        return self._moved(values, Arithmetic(dtype).ulp(values) / 2)

    def decide(self, step: Step, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        primitive, dtype = step.call.primitive, results[0].dtype
        if primitive.rounding is Rounding.DECISION and dtype.is_inexact and self._trial == 1:
            # A quotient that is rounded to 16 bits before it is truncated may cross a whole number.
            inputs = [reference.read(operand, primitive) for operand in operands]
            narrow = [rounding.with_each_step(x, _rounding_to(dtype)) for x in inputs]
            arrays.write(results[0], *reference.evaluate(step.call, narrow))
        else:
            super().decide(step, results, operands)
        if primitive.rounding is Rounding.SELECTION:
            scramble_undefined(results[0], operands, upwards=self._trial % 2 == 0)

    def _moved(self, values: Array, bound: Array) -> Array:
        if not rounding.is_inexact(values):
            return values
        if self._trial < 2:
            return np.asarray(values + bound * (-1) ** self._trial)
        error = rounding.signs(self._random, values.shape)
        if values.dtype.kind == "c":
            error = error * np.exp(2j * np.pi * self._random.random(values.shape))
        return np.asarray(values + bound * error)


def _rounding_to(dtype: dtypes.dtype) -> Callable[[Array], Array]:
    return lambda x: arrays.cast(arrays.cast(x, dtype), dtypes.of_numpy(x.dtype))


def scramble_undefined(result: Tensor, operands: Sequence[Tensor], upwards: bool) -> None:
    """Writes an extreme integer wherever a cast is undefined, since any integer is right there."""
    if result.dtype.category is not dtypes.Category.INTEGER:
        return
    limits = dtypes.iinfo(result.dtype)
    for operand in operands:
        if operand.dtype.is_inexact:
            whole = np.trunc(arrays.read(operand, dtypes.float64))
            fits = (whole >= limits.min) & (whole < limits.max + 1)
            np.copyto(arrays.memory_of(result), limits.max if upwards else limits.min, where=~fits)
