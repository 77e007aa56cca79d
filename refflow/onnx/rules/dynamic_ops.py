"""Ops whose bodies branch on sizes or build tables from them, written again without doing so.

Each rule takes the tracer and the op's arguments, and is used only if those have dynamic sizes. It
returns `NotImplemented` if the op's own body will do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.promotion import result_type
from refflow.core.trees import tree_leaves
from refflow.onnx.rules.table import op_rule
from refflow.onnx.rules.windows import repeat_pixels
from refflow.onnx.sizes.constraints import Caller
from refflow.onnx.sizes.expressions import (
    is_at_least,
    is_integer,
    is_same,
    is_symbol,
    maximum,
    minimum,
)
from refflow.ops.creation import from_data, ranges
from refflow.ops.creation.options import create
from refflow.ops.nn import interpolation, padding
from refflow.ops.nn.images import select_spatial
from refflow.ops.nn.interpolation_taps import Resizing, resize
from refflow.ops.nn.pooling import adaptive_max_pooling, average_pooling, max_pooling
from refflow.ops.nn.resampling import resample
from refflow.ops.reductions import calculus, variance
from refflow.ops.rules.dims import parse_varargs, wrap_dims
from refflow.ops.rules.operands import checked_constant, constant
from refflow.ops.rules.windows import grid_size, pooling_window
from refflow.ops.shape import joining, splitting, views

if TYPE_CHECKING:
    from refflow.onnx.tracer import Tracer


@op_rule(ranges.arange)
def _arange(
    tracer: Tracer, start: Any = None, end: Any = None, step: Any = 1, **options: Any
) -> Any:
    start, end = (0, start) if end is None else (0 if start is None else start, end)
    is_whole = all(map(is_integer, (start, end, step)))
    dtype = options.get("dtype") or (dtypes.int64 if is_whole else get_default_dtype())
    if dtype is dtypes.int64:
        start, end, step, is_whole = *map(math.trunc, (start, end, step)), True
    length = maximum(-((start - end) // step) if is_whole else math.ceil((end - start) / step), 0)
    if not dtype.is_inexact:
        start, step = math.trunc(start), math.trunc(step)

    def values(meta: Any) -> Tensor:
        exact = dtypes.float64 if dtype.is_inexact else dtypes.int64
        steps = ranges._iota(dense((length,), exact, meta.device), n=length)
        steps = steps * step if is_symbol(step) or step != 1 else steps
        return (steps + start if is_symbol(start) or start else steps).to(dtype)

    return create(options, [length], values, dtype)  # type: ignore[arg-type]


@op_rule(from_data.tensor, from_data.as_tensor)
def _tensor(tracer: Tracer, data: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    if isinstance(data, Tensor):
        return NotImplemented
    dtype = dtype or result_type(*tree_leaves(_as_lists(data)))

    def build(item: Any) -> Tensor:
        if isinstance(item, list):
            return joining.stack(list(map(build, item)))
        return item.to(dtype) if isinstance(item, Tensor) else constant(item, dtype).clone()

    return build(_as_lists(data)).to(device)


def _as_lists(data: Any) -> Any:
    return list(map(_as_lists, data)) if isinstance(data, tuple | list) else data


@op_rule(from_data.new_tensor)
def _new_tensor(tracer: Tracer, x: Tensor, data: Any, dtype: Any = None, **options: Any) -> Any:
    return from_data.tensor(data, dtype=dtype or x.dtype, device=options.get("device") or x.device)


@op_rule(Tensor.stride, Tensor.storage_offset)
def _layout(tracer: Tracer, x: Tensor, dim: int | None = None) -> Any:
    """Refuses the model's own calls. Ops use strides only to choose their results' layouts."""
    is_the_models = tracer.op_mode.outermost in ("stride", "storage_offset")
    if is_the_models and tracer.memory.has_dynamic_layout(x):
        tracer.note_side_effect("reads a memory layout that depends on a dynamic size")
    return NotImplemented


@op_rule(calculus.diff)
def _diff(
    tracer: Tracer, x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    """Takes all `n` steps, even if the example is empty after fewer."""
    if n < 2:
        return NotImplemented
    x = calculus.diff(x, 1, dim, prepend, append).movedim(dim, -1)
    for _ in range(n - 1):
        x = x[..., 1:] ^ x[..., :-1] if x.dtype is dtypes.bool else x[..., 1:] - x[..., :-1]
    return x.movedim(-1, dim)


@op_rule(variance._degrees_of_freedom)
def _degrees_of_freedom(tracer: Tracer, x: Tensor, count: Any, correction: Any) -> Any:
    return maximum(count - correction, 0.0)


@op_rule(views.squeeze)
def _squeeze(tracer: Tracer, x: Tensor, *dim: Any) -> Any:
    """Makes the file check which sizes are 1, because the result's rank depends on that."""
    dims = wrap_dims(parse_varargs(dim), x) if dim else range(x.ndim)
    with tracer.sizes.within(Caller.MODEL):
        shape = [size for at, size in enumerate(x.shape) if at not in dims or size != 1]
    return x.view(shape)


@op_rule(splitting.split)
def _split(tracer: Tracer, x: Tensor, size: Any, dim: int = 0) -> Any:
    """Splits into a fixed number of pieces, whose sizes may be dynamic."""
    if isinstance(size, tuple) or not (is_symbol(size) or is_symbol(x.shape[dim])):
        return NotImplemented
    pieces = -(-x.shape[dim] // size)
    count = getattr(pieces, "value", pieces)
    with tracer.sizes.within(Caller.MODEL):
        assert pieces == count
    sizes = (*[size] * (count - 1), x.shape[dim] - size * (count - 1))
    return tuple(splitting._split.several((), x, sizes=sizes, dim=dim % x.ndim))


@op_rule(splitting.tensor_split)
def _tensor_split(tracer: Tracer, x: Tensor, cuts: Any = None, dim: int = 0, **named: Any) -> Any:
    count = named.get("sections", cuts)
    if type(count) is not int or count < 1:
        return NotImplemented
    least, extra = x.shape[dim] // count, x.shape[dim] % count
    sizes = tuple(least + minimum(maximum(extra - at, 0), 1) for at in range(count))
    return tuple(splitting._split.several((), x, sizes=sizes, dim=dim % x.ndim))


@op_rule(padding.constant_pad_nd)
def _constant_pad(tracer: Tracer, x: Tensor, pad: Any, value: Any = 0) -> Any:
    starts, shape, crops = [0] * x.ndim, list(x.shape), [slice(None)] * x.ndim
    for dim, (before, after) in padding._widths(x, pad).items():
        if not (is_at_least(before, 0) and is_at_least(after, 0)):
            crops[dim] = slice(maximum(-before, 0), shape[dim] + minimum(after, 0))
        starts[dim], shape[dim] = maximum(before, 0), before + shape[dim] + after
    filler = checked_constant(value, x.dtype)
    return padding._constant_pad(
        x[tuple(crops)], filler, starts=tuple(starts), shape=tuple(shape), channels_last=False
    )


@op_rule(interpolation.interpolate)
def _interpolate(
    tracer: Tracer,
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    arguments = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    sizes, factors = interpolation._target(x, size, scale_factor, bool(recompute_scale_factor))
    is_static = not any(map(is_symbol, (*sizes, *factors, *x.shape[2:])))
    if is_static or mode == "area" or not (x.is_floating_point() or mode.startswith("nearest")):
        return NotImplemented
    tracer.run_plainly(interpolation.interpolate, x, *arguments)  # This checks the arguments.
    y = x.to(dtypes.accumulator(x.dtype))
    for dim in range(x.ndim - 1, 1, -1):
        old, new, factor = x.shape[dim], sizes[dim - 2], factors[dim - 2]
        if align_corners:
            step = (old - 1) * minimum(new - 1, 1) / maximum(new - 1, 1)
        else:
            step = old / new if factor is None else 1 / factor
        is_whole = isinstance(factor, float) and not is_symbol(factor) and factor.is_integer()
        if mode.startswith("nearest") and is_whole and y.dtype is dtypes.float32:
            y = repeat_pixels(y, dim=dim, factor=int(factor or 1))
        elif mode.startswith("nearest"):
            y = select_spatial(y, dim, _nearest(x, old, new, step, mode, sizes))
        else:
            if factor is not None and not is_whole and (mode != "bicubic" or antialias):
                step = _where(new - old, step, 1.0)
            resizing = Resizing(old, new, step, mode, bool(align_corners), antialias)
            y = resize(y, dim=dim, resizing=resizing)
    return y.to(x.dtype)


def _where(integer: Any, if_nonzero: Any, if_zero: Any) -> Any:
    is_nonzero = minimum(abs(integer), 1)
    return is_nonzero * if_nonzero + (1 - is_nonzero) * if_zero


def _nearest(x: Tensor, old: Any, new: Any, step: Any, mode: str, sizes: Any) -> Tensor:
    """Computes in ops the table that `interpolation._nearest` makes, with its two formulas."""
    centre = 0.0 if mode == "nearest" else 0.5
    outputs = ranges.arange(new, dtype=dtypes.float64, device=x.device) + centre
    real = dtypes.float64 if x.dtype is dtypes.float64 else dtypes.float32
    places = outputs * constant(step, real).double()
    places = (places - centre).to(real).clamp(min=0).double() + centre
    if (is_deep := interpolation._is_deep(x)) or len(sizes) == 2:
        if mode == "nearest":
            step = _where((new - old) * (new - 2 * old), step, old / new)
        is_small = (
            constant(0 if is_deep else sum(sizes), dtypes.int64) <= interpolation._SMALL_IMAGE
        )
        places = (outputs * constant(step, dtypes.float32).double()).where(is_small, places)
    return places.float().long().clamp(max=old - 1)


def _cells(x: Tensor, size: Any, count: Any) -> tuple[Tensor, Tensor]:
    """Computes `rules.windows.cells` in ops, with a width that is enough for any size."""
    edges = ranges.arange(count + 1, device=x.device).unsqueeze(1) * size
    count = maximum(count, 1)  # An empty grid has no cells, so its divisor does not matter.
    starts, ends = edges[:-1] // count, (edges[1:] + (count - 1)) // count
    members = starts + ranges.arange(size // count + 2, device=x.device)
    return members.minimum(ends - 1), members < ends


@op_rule(average_pooling.adaptive_average)
def _adaptive_average(tracer: Tracer, x: Tensor, grid: Any) -> Any:
    is_global = all(not is_symbol(count) and count == 1 for count in grid)
    if is_global or not any(map(is_symbol, (*grid, *x.shape[-len(grid) :]))):
        return NotImplemented
    for dim, count in enumerate(grid, -len(grid)):
        members, inside = _cells(x, x.shape[dim], count)
        shares = inside.to(x.dtype) / inside.sum(1, keepdim=True)
        x = resample(x, dim, members.where(inside, x.shape[dim]), shares)
    return x


@op_rule(adaptive_max_pooling._adaptive)
def _adaptive_max(tracer: Tracer, x: Tensor, output_size: Any, rank: int) -> Any:
    grid = grid_size(output_size, x.shape, rank)
    if not any(map(is_symbol, (*grid, *x.shape[-rank:]))):
        return NotImplemented
    members = [_cells(x, size, count)[0] for size, count in zip(x.shape[-rank:], grid, strict=True)]
    return adaptive_max_pooling._largest(x, members)


def _global_pooling(pool: Callable[..., Any], rank: int, reduce: Callable[..., Tensor]) -> None:
    """Lets a window span whole dynamic dims, as in `avg_pool2d(x, x.shape[2:])`."""

    @op_rule(pool)
    def pooled(
        tracer: Tracer, x: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **options: Any
    ) -> Any:
        window = pooling_window(rank, kernel_size, stride, 0, 1, False)
        dims = [
            dim
            for dim, size in enumerate(window.kernel, -rank)
            if is_symbol(size) and is_same(size, x.shape[dim])
        ]
        if not dims or rest or options or not x.is_floating_point():
            return NotImplemented
        kernel, strides = (
            [1 if dim in dims else size for dim, size in enumerate(sizes, -rank)]
            for sizes in (window.kernel, window.stride)
        )
        x = reduce(x, dims, keepdim=True)
        return x if len(dims) == rank else pool(x, kernel, strides)


for _rank in 1, 2, 3:
    _global_pooling(getattr(average_pooling, f"avg_pool{_rank}d"), _rank, Tensor.mean)
    _global_pooling(getattr(max_pooling, f"max_pool{_rank}d"), _rank, Tensor.amax)
