"""Average and power-average pooling over the last one, two or three dims."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.function_modes import exportable
from refflow.core.dispatch.op import Out, call_in_float32, op
from refflow.core.dispatch.primitive import decomposition, uninitialised
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import META
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.nn.images import check_image, image_format, in_format, lazy_table, table, tabulated
from refflow.ops.nn.pooling.max_pooling import max_pool
from refflow.ops.nn.resampling import resample, window_sum
from refflow.ops.rules.operands import FLOATS, INTEGERS, require, to_dtype
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like, suggest_memory_format
from refflow.ops.rules.windows import Window, cells, grid_size, per_dim, pooling_window, widest_cell
from refflow.ops.shape.views import piecewise_linear


@op(aliases=["nn.functional.avg_pool1d"])
def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Averages sliding windows over the last dim. See `avg_pool2d`."""
    sliding = pooling_window(1, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, sliding, count_include_pad, None)


@op("nn.functional.", out=Out.EXACT)
def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Averages each sliding window. By default the windows do not overlap.

    The zeros of the padding are counted, unless `count_include_pad` is false. Positions beyond the
    padding, which `ceil_mode` may add, never are. Integers are rounded towards zero.

    >>> F.avg_pool2d(refflow.arange(8.0).view(1, 2, 4), 2)
    tensor([[[2.5000, 4.5000]]])
    """
    sliding = pooling_window(2, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, sliding, count_include_pad, divisor_override)


@op("nn.functional.", out=Out.EXACT)
def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Averages sliding windows over the last three dims.

    The kernel must fit without the padding.
    """
    sliding = pooling_window(3, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, sliding, count_include_pad, divisor_override)


def _average(x: Tensor, sliding: Window, counts_padding: bool, divisor: int | None) -> Tensor:
    rank = len(sliding.kernel)
    check_image(x, rank, too_few=IndexError if rank == 2 else RuntimeError)
    size = x._desc.shape[-rank:]
    if rank == 3 and any(n < kernel for n, kernel in zip(size, sliding.kernel, strict=True)):
        raise RuntimeError(f"the image {tuple(size)} is smaller than kernel_size {sliding.kernel}")
    if divisor == 0:
        raise RuntimeError("divisor_override must not be 0")
    require(x.dtype, FLOATS + (INTEGERS if x.dtype is dtypes.int64 else ()))
    sums = window_sum(x, sliding)
    counts: Tensor | int = divisor or math.prod(sliding.kernel)
    if not divisor and (sliding.ceil_mode or (any(sliding.padding) and not counts_padding)):
        meta = contiguous_like(sums, sums.shape[-rank:])
        counts = _window_counts(meta=meta, window=sliding, size=size, counts_padding=counts_padding)
    means = sums / counts if x.is_floating_point() else sums.div(counts, rounding_mode="trunc")
    return _like_pooled(to_dtype(means, x.dtype), x, rank)


@tabulated
def _window_counts(
    *, meta: TensorMeta, window: Window, size: Shape, counts_padding: bool
) -> Tensor:
    """Counts each window's positions that lie in the image, or in the image and its padding."""
    return lazy_table(partial(_counts, window, size, meta.shape, counts_padding), meta)


def _counts(sliding: Window, size: Shape, output: Shape, counts_padding: bool) -> Array:
    counts: Array = np.array(1)
    each_dim = zip(size, output, sliding.kernel, sliding.stride, sliding.padding, strict=True)
    for n, windows, kernel, stride, pad in each_dim:
        starts = np.arange(windows) * stride - pad
        low, high = (-pad, n + pad) if counts_padding else (0, n)
        lengths = (starts + kernel).clip(low, high) - starts.clip(low, high)
        counts = np.multiply.outer(counts, lengths)
    return counts


def _like_pooled(y: Tensor, x: Tensor, rank: int) -> Tensor:
    """Makes `y` channels-last if `x` is, except after pooling over three dims."""
    if rank == 1 and not x._desc.is_row_major:
        return _like_pooled(y.unsqueeze(-2), x.unsqueeze(-2), 2).squeeze(-2)
    return in_format(y, suggest_memory_format(x) if rank == 2 else CONTIGUOUS)


@op(aliases=["nn.functional.adaptive_avg_pool1d"])
def adaptive_avg_pool1d(input: Tensor, output_size: Ints) -> Tensor:
    """Applies adaptive average pooling over the last dim. See `adaptive_avg_pool2d`."""
    if input.ndim not in (2, 3):
        raise RuntimeError(f"input must have 2 or 3 dims, not shape {tuple(input.shape)}")
    grid = per_dim("output_size", output_size, 1, least=0)
    return _average_cells(input.unsqueeze(-2), (1, *grid)).squeeze(-2)


@op("nn.functional.")
def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """Averages each cell in a grid of `output_size`, where None keeps the input's size.

    Of `n` cells over `size` inputs, cell `i` runs from ⌊i·size/n⌋ to ⌈(i+1)·size/n⌉.

    >>> F.adaptive_avg_pool2d(refflow.ones(8, 3, 7, 5), 1).shape
    refflow.Size([8, 3, 1, 1])
    """
    return _average_cells(input, grid_size(output_size, input.shape, 2))


@op("nn.functional.")
def adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    """Applies adaptive average pooling over the last three dims. See `adaptive_avg_pool2d`."""
    return _average_cells(input, grid_size(output_size, input.shape, 3))


def _average_cells(x: Tensor, grid: Shape) -> Tensor:
    """Rounds 16-bit floats once. A single cell is a mean, which does so without a wider copy."""
    is_mean = all(type(count) is int and count == 1 for count in grid)
    y: Tensor = (
        adaptive_average(x, grid) if is_mean else call_in_float32(adaptive_average, (x, grid), {})
    )
    return y


@exportable
def adaptive_average(x: Tensor, grid: Shape) -> Tensor:
    rank = len(grid)
    if x.ndim not in (rank + 1, rank + 2) or 0 in x._desc.shape[-rank:]:
        raise RuntimeError(
            f"input must have {rank + 1} or {rank + 2} dims and an image, not {tuple(x.shape)}"
        )
    if grid == (1,) * rank:
        return in_format(x.mean(tuple(range(-rank, 0)), keepdim=True), image_format(x, rank))
    require(x.dtype, FLOATS)
    means = piecewise_linear(x)
    for dim, total in enumerate(grid, -rank):
        size = x.shape[dim]
        if type(size) is type(total) is int and size == total == 1 and dim < -1:
            continue
        taps = cell_taps(meta=contiguous_like(x, (total, widest_cell(size, total))), size=size)
        means = resample(means, dim, *taps)
    return _like_pooled(means, x, rank)


@decomposition(lambda meta, size: (meta.replace(dtype=dtypes.int64), meta), gradients=lambda: ())
def cell_taps(*, meta: TensorMeta, size: int) -> tuple[Tensor, Tensor]:
    """Returns the sources and weights with which `resample` averages each cell.

    `meta` describes the weights.
    """
    if meta.device is META:
        return uninitialised(meta.replace(dtype=dtypes.int64)), uninitialised(meta)
    members, inside = cells(size, meta.shape[0])
    shares = inside / inside.sum(1, keepdims=True)
    return table(np.where(inside, members, size), meta), table(shares, meta).to(meta.dtype)


@op("nn.functional.", in_float32=True, rows=1)
def lp_pool1d(
    input: Tensor,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """Applies power-average pooling over the last dim. See `lp_pool2d`."""
    return _power_sum(input, norm_type, pooling_window(1, kernel_size, stride, 0, 1, ceil_mode))


@op("nn.functional.", in_float32=True, rows=2)
def lp_pool2d(
    input: Tensor,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """Computes `(Σ xᵖ) ** (1 / p)` over each window.

    No absolute value is taken unless `p` is infinite. A partial last window of `ceil_mode` is
    scaled up to a whole one. Where the sum is 0, the gradient is 0.
    """
    return _power_sum(input, norm_type, pooling_window(2, kernel_size, stride, 0, 1, ceil_mode))


@op("nn.functional.", in_float32=True, rows=3)
def lp_pool3d(
    input: Tensor,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """Applies power-average pooling over the last three dims. See `lp_pool2d`."""
    return _power_sum(input, norm_type, pooling_window(3, kernel_size, stride, 0, 1, ceil_mode))


def _power_sum(x: Tensor, p: float, sliding: Window) -> Tensor:
    if p == 0:
        raise ZeroDivisionError("norm_type must not be 0")
    if math.isinf(p):
        sign = 1 if p > 0 else -1
        return sign * max_pool(sign * x.abs(), sliding)[0]
    mean = _average(
        x ** (int(p) if p == int(p) and not x.is_floating_point() else p), sliding, True, None
    )
    mean = mean.where(mean != 0, mean.detach())
    return (mean * math.prod(sliding.kernel)) ** (1 / p)
