"""New tensors from a shape. Each takes the keywords in `Options`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np

from refflow.core import devices, dtypes, modes
from refflow.core.arguments import Ints, Options
from refflow.core.dtypes import Number
from refflow.core.layout import Layout, dense, memory_format
from refflow.core.modes import get_default_dtype
from refflow.core.op import Out, op
from refflow.core.primitive import Kind, copy, primitive, uninitialised
from refflow.core.promotion import dtype_of_number
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.dims import spread
from refflow.ops.rules.layouts import PRESERVE, like
from refflow.ops.rules.operands import FLOATS, INTEGERS, fitting, require, to_dtype


def make(
    options: Options,
    shape: Sequence[int],
    fill: Callable[[Layout], Tensor],
    dtype: dtypes.dtype | None = None,
    model: Tensor | None = None,
    format: memory_format | None = None,
) -> Tensor:
    """Applies the options. What they leave open follows `dtype`, `model` or the defaults."""
    dtype = options.get("dtype") or dtype or (get_default_dtype() if model is None else model.dtype)
    device = options.get("device")
    if device is None:
        device = devices.get_default_device() if model is None else model.device
    device = devices.placed(device)
    if format is PRESERVE and model is not None:
        layout = like(model, dtype)
        layout = layout if layout.device is device else layout.but(device=device)
    else:
        layout = dense(shape, dtype, device, None if format is None else format.order(len(shape)))
    made = fill(layout).pin_memory() if options.get("pin_memory") else fill(layout)
    return made.requires_grad_() if options.get("requires_grad") else made


def make_like(
    options: Options, input: Tensor, fill: Callable[[Layout], Tensor], format: memory_format | None
) -> Tensor:
    return make(options, input._layout.shape, fill, None, input, format or PRESERVE)


def _unset(layout: Layout) -> Tensor:
    return mark_unset(uninitialised(layout))


def mark_unset(x: Tensor) -> Tensor:
    """Under `use_deterministic_algorithms`, fills new memory with NaN or the largest integer."""
    determinism, dtype = modes.process.determinism, x.dtype
    if determinism.is_enabled and determinism.fills_memory:
        x.fill_(math.nan if dtype.is_inexact else dtype is dtypes.bool or dtypes.iinfo(dtype).max)
    return x


def _filled(value: Number) -> Callable[[Layout], Tensor]:
    return lambda layout: copy(layout, fitting(value, layout.dtype, "fill_value"))


@op(out=True)
def empty(
    *size: Ints, memory_format: memory_format | None = None, **options: Unpack[Options]
) -> Tensor:
    """A tensor that holds whatever its memory held before, unless in deterministic mode."""
    return make(options, spread(size), _unset, format=memory_format)


@op(out=True)
def zeros(*size: Ints, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros."""
    return make(options, spread(size), _filled(0))


@op(out=True)
def ones(*size: Ints, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones."""
    return make(options, spread(size), _filled(1))


@op(out=True)
def full(size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value, whose Python type gives the default dtype."""
    return make(options, size, _filled(fill_value), dtype_of_number(fill_value))


@op()
def empty_like(
    input: Tensor, *, memory_format: memory_format | None = None, **options: Unpack[Options]
) -> Tensor:
    """`empty` with the shape, dtype, device and order in memory of `input`."""
    return make_like(options, input, _unset, memory_format)


@op()
def zeros_like(
    input: Tensor, *, memory_format: memory_format | None = None, **options: Unpack[Options]
) -> Tensor:
    """`empty_like`, filled with 0."""
    return make_like(options, input, _filled(0), memory_format)


@op()
def ones_like(
    input: Tensor, *, memory_format: memory_format | None = None, **options: Unpack[Options]
) -> Tensor:
    """`empty_like`, filled with 1."""
    return make_like(options, input, _filled(1), memory_format)


@op()
def full_like(
    input: Tensor,
    fill_value: Number,
    *,
    memory_format: memory_format | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`empty_like`, filled with a value."""
    return make_like(options, input, _filled(fill_value), memory_format)


@op("Tensor.")
def new_empty(self: Tensor, *size: Ints, **options: Unpack[Options]) -> Tensor:
    """`empty` with the dtype and device of this tensor."""
    return make(options, spread(size), _unset, model=self)


@op("Tensor.")
def new_zeros(self: Tensor, *size: Ints, **options: Unpack[Options]) -> Tensor:
    """`zeros` with the dtype and device of this tensor."""
    return make(options, spread(size), _filled(0), model=self)


@op("Tensor.")
def new_ones(self: Tensor, *size: Ints, **options: Unpack[Options]) -> Tensor:
    """`ones` with the dtype and device of this tensor."""
    return make(options, spread(size), _filled(1), model=self)


@op("Tensor.")
def new_full(
    self: Tensor, size: Sequence[int], fill_value: Number, **options: Unpack[Options]
) -> Tensor:
    """`full` with the dtype and device of this tensor."""
    return make(options, size, _filled(fill_value), model=self)


@op()
def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """`empty` with these strides, on a storage just large enough."""
    return make(options, size, lambda layout: _unset(layout.restrided(size, stride)))


@op("Tensor.")
def new_empty_strided(
    self: Tensor, size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]
) -> Tensor:
    """`empty_strided` with the dtype and device of this tensor."""
    return make(options, size, lambda each: _unset(each.restrided(size, stride)), model=self)


@op(out=True)
def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """An `n` by `m` matrix of zeros, with ones on its diagonal."""

    def identity(layout: Layout) -> Tensor:
        rows, columns = (arange(size, device=layout.device) for size in layout.shape)
        return copy(layout, rows.unsqueeze(1) == columns)

    return make(options, (n, n if m is None else m), identity)


@op(out=Out.FLAT)
def arange(
    start: Number | None = None,
    end: Number | None = None,
    step: Number = 1,
    **options: Unpack[Options],
) -> Tensor:
    """`start + i * step` until just before `end`. One argument alone is `end`.

    The result is int64 if all three are ints. Floats are computed in float64 and rounded once.
    """
    if end is None:
        start, end = 0, start
    if end is None:
        raise TypeError("the argument end is missing")
    given = 0 if start is None else start, end, step
    if any([isinstance(number, complex) or not math.isfinite(number) for number in given]):
        raise RuntimeError(f"start, end and step must be real and finite, not {given}")
    natural = get_default_dtype() if float in map(type, given) else dtypes.int64
    dtype = options.get("dtype") or natural
    require(dtype, INTEGERS + FLOATS, "a result")
    first, stop, stride = [number.real for number in given]
    if dtype is dtypes.int64:  # alone among the dtypes, it truncates before it counts
        first, stop, stride, natural = int(first), int(stop), int(stride), dtype
    if not stride or (stop - first) * stride < 0:
        raise RuntimeError(f"step {step} does not lead from {first} to {end}")
    if natural is dtypes.int64:
        length = int(-((first - stop) // stride))
    else:
        length = math.ceil((stop - first) / stride)
    if not dtype.is_inexact:
        first, stride = int(first), int(stride)

    def values(layout: Layout) -> Tensor:
        exact = dtypes.float64 if dtype.is_inexact else dtypes.int64
        steps = _count_up(dense((length,), exact, layout.device), n=length)
        return to_dtype(steps if (first, stride) == (0, 1) else steps * stride + first, dtype)

    return make(options, [length], values, dtype)


@primitive(Kind.MOVES)
def _count_up(*, n: int) -> Array:
    return np.arange(n)


@op()
def empty_permuted(
    size: Sequence[int], physical_layout: Sequence[int], **options: Unpack[Options]
) -> Tensor:
    """`empty`, whose dims nest in memory in the order of `physical_layout`, outermost first."""
    if sorted(physical_layout) != list(range(len(size))):
        raise RuntimeError(f"physical_layout {physical_layout} is not an order of {len(size)} dims")
    order = physical_layout[::-1]
    return make(options, size, lambda each: _unset(dense(size, each.dtype, each.device, order)))


@op()
def scalar_tensor(s: Number, **options: Unpack[Options]) -> Tensor:
    """A 0-d tensor, of the default floating dtype whatever the number."""
    return make(options, (), _filled(s))
