"""Tensors of evenly spaced numbers."""

from __future__ import annotations

import math
from typing import Unpack

import numpy as np

from refflow.core.dispatch.arguments import Options
from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.promotion import result_type
from refflow.core.tensor.storage import Array
from refflow.ops.creation.options import create
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, require, to_dtype


@op(out=Out.FLAT)
def arange(
    start: Number | None = None,
    end: Number | None = None,
    step: Number = 1,
    **options: Unpack[Options],
) -> Tensor:
    """Returns the numbers `start + i * step` up to but not including `end`.

    A single argument is `end`. The result is int64 if all three are ints. Floats are computed in
    float64 and rounded once.

    >>> refflow.arange(1, 10, 3)
    tensor([1, 4, 7])
    """
    if end is None:
        start, end = 0, start
    if end is None:
        raise TypeError("the argument end is missing")
    given = 0 if start is None else start, end, step
    for number in given:
        if type(number) is not int and (isinstance(number, complex) or not math.isfinite(number)):
            raise RuntimeError(f"start, end and step must be real and finite, not {given}")
    natural = get_default_dtype() if float in map(type, given) else dtypes.int64
    dtype = options.get("dtype") or natural
    require(dtype, INTEGERS + FLOATS, "a result")
    first, stop, stride = [number.real for number in given]
    # Only for int64 does PyTorch truncate the arguments before it counts the elements.
    if dtype is dtypes.int64:
        first, stop, stride, natural = int(first), int(stop), int(stride), dtype
    if not stride or (stop - first) * stride < 0:
        raise RuntimeError(f"step {step} does not lead from {first} to {end}")
    if natural is dtypes.int64:
        length = int(-((first - stop) // stride))
    else:
        length = math.ceil((stop - first) / stride)
    if not dtype.is_inexact:
        first, stride = int(first), int(stride)

    def values(meta: TensorMeta) -> Tensor:
        if (first, stride) == (0, 1):
            return _iota(meta, n=length)
        exact = dtypes.float64 if dtype.is_inexact else dtypes.int64
        steps = _iota(dense((length,), exact, meta.device), n=length)
        return to_dtype((steps if stride == 1 else steps * stride) + first, dtype)

    return create(options, [length], values, dtype)


@primitive(Rounding.EXACT)
def _iota(*, n: int) -> Array:
    return np.arange(n)


def _spaced(
    start: Tensor | Number,
    end: Tensor | Number,
    steps: int,
    options: Options,
    base: float | None = None,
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

    def values(meta: TensorMeta) -> Tensor:
        step = last / max(steps - 1, 1) - first / max(steps - 1, 1)
        spaced = _evenly_spaced.body if natural.is_complex else _evenly_spaced
        numbers = {"steps": steps, "first": first, "last": last, "step": step}
        if base is None and not dtype.is_complex:
            evenly: Tensor = spaced(meta=meta, **numbers)
            return evenly
        exact = dtypes.complex128 if natural.is_complex else dtypes.float64
        wide: Tensor = spaced(meta=meta.replace(dtype=exact), **numbers)
        return (wide if base is None else base**wide).to(dtype)

    return create(options, [steps], values, dtype)


@decomposition(lambda meta, **_: meta, gradients=lambda: ())
def _evenly_spaced(
    *, meta: TensorMeta, steps: int, first: Number, last: Number, step: Number
) -> Tensor:
    """Measures each half of the numbers from its own end, so that both ends are exact."""
    taken = arange(steps, dtype=dtypes.float64, device=meta.device)
    is_early = taken < max(steps // 2, 1)
    exact = (first + step * taken).where(is_early, last - step * (steps - 1 - taken))
    return exact.to(meta.dtype)


@op(out=Out.FLAT)
def linspace(
    start: Tensor | Number, end: Tensor | Number, steps: int, **options: Unpack[Options]
) -> Tensor:
    """Returns `steps` evenly spaced numbers from `start` to `end`, both included.

    For an integer dtype, `start` and `end` are truncated first.

    >>> refflow.linspace(0, 1, 5)
    tensor([0.0000, 0.2500, 0.5000, 0.7500, 1.0000])
    """
    return _spaced(start, end, steps, options)


@op(out=Out.FLAT)
def logspace(
    start: Tensor | Number,
    end: Tensor | Number,
    steps: int,
    base: float = 10.0,
    **options: Unpack[Options],
) -> Tensor:
    """Returns `base` raised to each power in `linspace(start, end, steps)`."""
    return _spaced(start, end, steps, options, base)


@op(out=Out.FLAT)
def range(start: Number, end: Number, step: Number = 1, **options: Unpack[Options]) -> Tensor:
    """Returns evenly spaced numbers like `arange`, but includes `end` if a step reaches it.

    The default dtype is floating.
    """
    if not step or (end.real - start.real) * step.real < 0:
        raise RuntimeError(f"step {step} does not lead from {start} to {end}")
    length = int((end.real - start.real) / step.real) + 1
    return _spaced(start, start + (length - 1) * step, length, options)
