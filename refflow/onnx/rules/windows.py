"""Primitives on images: convolution, pooling, patches and resizing."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import decomposition
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Array
from refflow.onnx.errors import InexpressibleError
from refflow.onnx.program import INT64, Var
from refflow.onnx.rules.table import Context, require_float, require_opset, rule
from refflow.onnx.sizes.expressions import is_symbol, maximum, minimum
from refflow.ops.nn import convolution, interpolation_taps, padding, patches, resampling
from refflow.ops.nn.pooling import adaptive_max_pooling, average_pooling, max_pooling
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.windows import Window

_NEAREST = {
    "mode": "nearest",
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
}


def _geometry(window: Window, after: Shape | None = None) -> dict[str, Any]:
    return {
        "kernel_shape": list(map(operator.index, window.kernel)),
        "strides": list(map(operator.index, window.stride)),
        "pads": list(map(operator.index, (*window.padding, *(after or window.padding)))),
    }


def _convolution_options(window: Window, groups: int) -> dict[str, Any]:
    """A dynamic kernel size is left out, and the runtime then takes it from the weight."""
    known = window._replace(kernel=()) if any(map(is_symbol, window.kernel)) else window
    options = _geometry(known) | {"group": groups, "dilations": list(window.dilation)}
    return {name: value for name, value in options.items() if value}


@rule(convolution._convolution)
def _convolution(
    ctx: Context, x: Var, weight: Var, bias: Var | None, *, window: Window, groups: int
) -> Var:
    require_float(x)
    return x.apply("Conv", weight, bias, **_convolution_options(window, groups))


@rule(convolution._convolution_input)
def _convolution_input(
    ctx: Context, y: Var, weight: Var, *, size: Shape, window: Window, groups: int
) -> Var:
    require_float(y)
    extra = [n - least for n, least in zip(size, window.input(y.shape[2:]), strict=True)]
    options = _convolution_options(window, groups)
    return y.apply("ConvTranspose", weight, output_padding=extra, **options)


def _as_batch(x: Var, rank: int) -> Var:
    """Reshapes a variable to have exactly two dims before the last `rank`."""
    if x.ndim == rank + 2:
        return x
    return x.reshape([math.prod(x.shape[:-rank]), 1, *x.shape[-rank:]])


def _reach(window: Window, size: Shape, output: Shape) -> Shape:
    """Returns the padding after each dim, which `ceil_mode` extends to the last window's end."""
    if not window.ceil_mode:
        return window.padding
    each = zip(window.padding, window.input(output), size, strict=True)
    return tuple(pad + maximum(end - n, 0) for pad, end, n in each)


@rule(max_pooling._max_pool)
def _max_pool(ctx: Context, x: Var, *, window: Window) -> tuple[Var, Var]:
    if x.dtype.itemsize > 1:
        require_float(x)
    rank = len(window.kernel)
    images, size = _as_batch(x, rank), x.shape[-rank:]
    options = _geometry(window) | {"dilations": list(window.dilation)}
    output, needs_trimming = ctx.shape[-rank:], False
    if window.ceil_mode:
        each = zip(size, window.padding, window.extent, window.stride, strict=True)
        rounded_up = tuple(-((extent - n - 2 * pad) // step) + 1 for n, pad, extent, step in each)
        # Before opset 22 the operator keeps a last window that starts in the padding.
        if rounded_up == output or any(map(is_symbol, size)):
            options, needs_trimming = options | {"ceil_mode": 1}, rounded_up != output
        else:
            options |= _geometry(window, _reach(window, size, output))
    pooled = [*images.shape[:2], *ctx.shape[-rank:]]
    # Finding indices is slow, so they get an operator of their own, which is usually dropped.
    places = images.several("MaxPool", [x.dtype, INT64], **options)[1]
    plane = images.several("Shape", [INT64])[0].shaped([rank + 2]).slice({0: slice(2, None)})
    in_plane = places.apply("Mod", plane.reduce("ReduceProd", [0], keep=False))
    peaks = images.apply("MaxPool", **options)
    if not needs_trimming:
        return peaks.shaped(pooled), in_plane.shaped(pooled)
    bounds = [0] * rank, output, list(range(2, rank + 2))
    return peaks.apply("Slice", *bounds).shaped(pooled), in_plane.apply("Slice", *bounds).shaped(
        pooled
    )


@rule(adaptive_max_pooling._box_argmax)
def _box_peaks(ctx: Context, x: Var, members: list[Var]) -> Var:
    if any(each.ndim != 2 for each in members):
        raise InexpressibleError("ONNX has no pooling whose windows differ between channels")
    rank = len(members)
    leading, size = x.shape[:-rank], x.shape[-rank:]
    places = ctx.program.full((), 0, INT64)
    for dim, each in enumerate(members):  # The boxes' dims come first, then those in a box.
        shape = [each.shape[at // rank] if at % rank == dim else 1 for at in range(2 * rank)]
        places = places * size[dim] + each.reshape(shape)
    boxes, taps = (math.prod(each.shape[at] for each in members) for at in (0, 1))
    places = places.reshape([boxes, taps])
    values = x.reshape([*leading, math.prod(size)]).widened().apply("Gather", places, axis=-1)
    (winners,) = values.several("ArgMax", [INT64], axis=-1)
    found = places.expand([*leading, boxes, taps]).apply("GatherElements", winners, axis=-1)
    return found.shaped([*leading, boxes, 1])


@rule(resampling._window_sum)
def _window_sum(ctx: Context, x: Var, *, window: Window) -> Var:
    require_float(x)
    rank, count = len(window.kernel), math.prod(window.kernel)
    images, after = _as_batch(x, rank), _reach(window, x.shape[-rank:], ctx.shape[-rank:])
    if after != window.padding:
        images = images.pad([0, 0, *window.padding], [0, 0, *after])
        window = window._replace(padding=(0,) * rank)
    mean = images.apply("AveragePool", count_include_pad=1, **_geometry(window))
    mean = mean.shaped([*images.shape[:2], *ctx.shape[-rank:]]).reshape(ctx.shape)
    total = mean * count
    total.notes["mean and count"] = mean, count
    return total


@rule(patches._im2col)
def _to_columns(ctx: Context, x: Var, *, window: Window) -> Var:
    margins = [*[0] * (x.ndim - 2), *window.padding]
    y, output = x.pad(margins, margins), window.output(x.shape[-2:])
    for dim in (-2, -1):  # Each dim becomes two: the tap and the window.
        axis, taps, count = y.ndim + dim, window.kernel[dim], output[dim]
        offsets = ctx.program.arange(taps).reshape([taps, 1]) * window.dilation[dim]
        places = offsets + ctx.program.arange(count) * window.stride[dim]
        shape = [*y.shape[:axis], taps, count, *y.shape[axis + 1 :]]
        y = y.apply("Gather", places, axis=axis).shaped(shape)
    return y.movedim([y.ndim - 2], y.ndim - 3)


@rule(patches._col2im)
def _from_columns(ctx: Context, x: Var, *, size: Shape, window: Window) -> Var:
    require_opset(x, 18)
    require_float(x)
    planes, taps = math.prod(ctx.shape[:-2]), math.prod(window.kernel)
    columns = x.reshape([planes, taps, math.prod(window.output(size))])
    options = _geometry(window) | {"dilations": list(window.dilation)}
    images = columns.apply("Col2Im", size, options.pop("kernel_shape"), **options)
    return images.shaped([planes, 1, *size])


def _resize(x: Var, dim: int, factor: int, **options: str) -> Var:
    """Resizes by a whole factor, together with another dim if that was resized just before."""
    scales = np.ones(x.ndim, np.float32)
    earlier, before = x.notes.get("resized", (None, scales))
    if earlier == options and before[dim] == 1:
        x, scales = x.first, before.copy()
    scales[dim] = factor
    made = x.apply("Resize", None, x.program.constant(scales), **options)
    made.notes["resized"] = options, scales
    return made


def _whole_factor(x: Var, dim: int, resized: int) -> int | None:
    """Returns the whole factor by which a static spatial dim grows, if there is one."""
    is_image = x.is_float and x.dtype.itemsize <= 4 and 2 <= dim < x.ndim <= 5
    if is_symbol(resized) or is_symbol(x.shape[dim]):
        return None
    factor, rest = divmod(resized, x.shape[dim] or 1)
    return factor if is_image and factor > 1 and not rest else None


def repeated(x: Var, index: Var, dim: int) -> Var | None:
    """Writes a gather that repeats each element as `Resize`, which runtimes do faster."""
    factor = _whole_factor(x, dim, index.shape[0]) if index.ndim == 1 else None
    if not factor or index.known is None:
        return None
    if not np.array_equal(index.known, np.arange(index.shape[0]) // factor):
        return None
    return _resize(x, dim, factor, **_NEAREST)


@decomposition(lambda x, dim, factor: resampling.resized_along(x, dim, x.shape[dim] * factor))
def repeat_pixels(x: Tensor, *, dim: int, factor: int) -> Tensor:
    """Upsamples a dynamic dim by repetition. It stays one primitive, so that it has a rule."""
    return x.repeat_interleave(factor, dim)


@rule(repeat_pixels)
def _repeat_pixels(ctx: Context, x: Var, *, dim: int, factor: int) -> Var:
    return _resize(x, dim, factor, **_NEAREST)


def _is_plain_linear_resize(call: Call) -> bool:
    """Whether a dynamic dim is resized with the step that `Resize` works out from the sizes."""
    (x,), resizing = call.inputs, call.attributes["resizing"]
    size, resized, step = resizing[:3]
    is_linear = resizing.mode.endswith("linear") and not resizing.antialias
    if not (is_linear and x.itemsize == 4 and (is_symbol(size) or is_symbol(resized))):
        return False
    if is_symbol(step):
        return resizing.aligned or step is size / resized
    return (1 / step).is_integer() and resized == size * round(1 / step)  # type: ignore[no-any-return]


@rule(interpolation_taps.resize, applies=_is_plain_linear_resize)
def _resize_linearly(
    ctx: Context, x: Var, *, dim: int, resizing: interpolation_taps.Resizing
) -> Var:
    convention = "align_corners" if resizing.aligned else "half_pixel"
    earlier, dims = x.notes.get("resized to", (None, ()))
    source, dims = (
        (x.first, (*dims, dim)) if earlier == convention and dim not in dims else (x, (dim,))
    )
    made = source.apply(
        "Resize", None, None, ctx.shape, mode="linear", coordinate_transformation_mode=convention
    )
    made.notes["resized to"] = convention, dims
    return made


def _has_dynamic_table(call: Call) -> bool:
    sizes = *call.results[0].shape, *call.attributes.get("size", ()), call.attributes.get("before")
    return any(map(is_symbol, sizes))


@rule(padding._constant_pad)
def _constant_pad(
    ctx: Context, x: Var, value: Var, *, starts: Shape, shape: Shape, channels_last: bool
) -> Var:
    ends = [n - start - own for n, start, own in zip(shape, starts, x.shape, strict=True)]
    return x.pad(starts, ends, value)


@rule(padding._padding_sources, applies=_has_dynamic_table)
def _padding_sources(ctx: Context, *, meta: TensorMeta, mode: str, before: int, after: int) -> Var:
    size = meta.shape[0] - before - after
    places = ctx.program.arange(meta.shape[0])
    if mode == "circular":
        kept = size + minimum(before, 0) + minimum(after, 0)
        wrapped: Var = (places - maximum(before, 0)).apply("Mod", kept)
        return wrapped + places.like(maximum(-before, 0))
    if mode == "reflect":
        return places.like(size - 1) - abs(abs(places - before) - (size - 1))
    return (places - before).apply("Max", 0).apply("Min", size - 1)


@rule(average_pooling._window_counts, applies=_has_dynamic_table)
def _window_counts(
    ctx: Context, *, meta: TensorMeta, window: Window, size: Shape, counts_padding: bool
) -> Var:
    counts = ctx.program.full((), 1, INT64)
    for dim, (n, windows, pad) in enumerate(zip(size, meta.shape, window.padding, strict=True)):
        low, high = (-pad, n + pad) if counts_padding else (0, n)
        starts = ctx.program.arange(windows).reshape([windows, *[1] * (len(size) - dim - 1)])
        starts = starts * window.stride[dim] - pad
        counts *= (starts + window.kernel[dim]).apply("Min", high) - starts.apply("Max", low)
    return counts


def _is_linear(sources: Array, weights: Array, positions: Array, size: int) -> bool:
    """Whether the tables interpolate between the two inputs around each position."""
    if sources.shape[1] != 2 or (np.diff(sources) > 1).any() or (np.diff(sources) < 0).any():
        return False
    rounding = 4 * np.finfo(np.float32).eps
    reached = (sources * weights.astype(np.float64)).sum(1)
    return bool(
        (weights >= 0).all()
        and (sources < size).all()
        and np.allclose(weights.sum(1), 1, rtol=0, atol=rounding)
        and np.allclose(reached, positions.clip(0, size - 1), rtol=0, atol=rounding * size)
    )


@rule(resampling._resample)
def _blend(ctx: Context, x: Var, sources: Var, weights: Var, *, dim: int) -> Var:
    size, (resized, taps) = x.shape[dim], sources.shape
    factor = _whole_factor(x, dim, resized)
    if factor and sources.known is not None and weights.known is not None:
        outputs = np.arange(resized)
        conventions = {
            "half_pixel": (outputs + 0.5) / factor - 0.5,
            "align_corners": outputs * (size - 1) / (resized - 1),
        }
        for name, positions in conventions.items():
            if _is_linear(sources.known, weights.known, positions, size):
                return _resize(x, dim, factor, mode="linear", coordinate_transformation_mode=name)
    if sources.known is None or is_symbol(size) or (sources.known == size).any():
        # A source that is equal to the size marks an unused tap.
        x = x.pad([0] * x.ndim, replace_dim((0,) * x.ndim, dim, 1))
    shares = weights.cast(x.dtype).reshape([resized, taps, *[1] * (x.ndim - dim - 1)])
    terms = x.apply("Gather", sources, axis=dim) * shares
    return terms.reduce("ReduceSum", [dim + 1], keep=False)
