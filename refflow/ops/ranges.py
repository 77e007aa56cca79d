"""Evenly spaced numbers. Each is computed in float64 and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Unpack

from refflow.core import dtypes
from refflow.core.arguments import Options
from refflow.core.dtypes import Number
from refflow.core.layout import Layout
from refflow.core.op import Out, op
from refflow.core.promotion import result_type
from refflow.core.tensor import Tensor
from refflow.ops.creation import arange, make
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, require


def _spaced(
    start: Tensor | Number,
    end: Tensor | Number,
    steps: int,
    options: Options,
    then: Callable[[Tensor], Tensor],
) -> Tensor:
    if steps < 0:
        raise RuntimeError(f"steps must be non-negative, not {steps}")
    if any(isinstance(each, Tensor) and each.ndim for each in (start, end)):
        raise RuntimeError("start and end must be numbers or 0-d tensors")
    first, last = (each.item() if isinstance(each, Tensor) else each for each in (start, end))
    natural = result_type(0.0, first, last)
    dtype = options.get("dtype") or natural
    require(dtype, INTEGERS + FLOATS + COMPLEX, "a result")
    if natural.is_complex and not dtype.is_complex:
        raise RuntimeError(f"complex ends need a complex dtype, not {dtype.name}")
    if not dtype.is_inexact:
        first, last = int(first.real), int(last.real)

    def values(layout: Layout) -> Tensor:
        step = last / max(steps - 1, 1) - first / max(steps - 1, 1)
        taken = arange(steps, dtype=dtypes.float64, device=layout.device)
        # Each half is measured from its own end, so that both ends are exact.
        is_early = taken < max(steps // 2, 1)
        spaced = (first + step * taken).where(is_early, last - step * (steps - 1 - taken))
        return then(spaced).to(dtype)

    return make(options, [steps], values, dtype)


@op(out=Out.FLAT)
def linspace(
    start: Tensor | Number, end: Tensor | Number, steps: int, **options: Unpack[Options]
) -> Tensor:
    """`steps` numbers from `start` to `end`, both included.

    An integer dtype truncates those first.
    """
    return _spaced(start, end, steps, options, lambda values: values)


@op(out=Out.FLAT)
def logspace(
    start: Tensor | Number,
    end: Tensor | Number,
    steps: int,
    base: float = 10.0,
    **options: Unpack[Options],
) -> Tensor:
    """`base` to the power of `linspace(start, end, steps)`."""
    return _spaced(start, end, steps, options, lambda exponents: base**exponents)


@op(out=Out.FLAT)
def range(start: Number, end: Number, step: Number = 1, **options: Unpack[Options]) -> Tensor:
    """As `arange`, but of floats by default, and `end` is included if a step lands on it."""
    if not step or (end.real - start.real) * step.real < 0:
        raise RuntimeError(f"step {step} does not lead from {start} to {end}")
    length = int((end.real - start.real) / step.real) + 1
    return _spaced(start, start + (length - 1) * step, length, options, lambda values: values)
