"""Pooling over the last two dims of (batch, channels, height, width). The batch is optional."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refflow.core import dtypes
from refflow.core.arguments import Ints, convert
from refflow.core.layout import Layout, Shape
from refflow.core.op import op
from refflow.core.primitive import Kind, fused, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.joining import stack
from refflow.ops.rules.dims import (
    as_tuple,
)
from refflow.ops.rules.layouts import (
    CONTIGUOUS,
    apparent_format,
    fresh,
)
from refflow.ops.rules.operands import (
    FLOATS,
    INTEGERS,
    require,
)
from refflow.ops.rules.windows import Window, per_dim, window


def _check_image(x: Tensor) -> None:
    if x.ndim not in (3, 4) or not x.shape[-3:].numel():
        raise RuntimeError(
            f"input must have 3 or 4 dims, of which only a batch may be empty, not {tuple(x.shape)}"
        )


@op("nn.functional.")
def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window, which by default do not overlap. Padding never wins.

    An index counts along the flattened image. It names the first of equal values, or the last NaN.
    """
    _check_image(input)
    require(input.dtype, INTEGERS + FLOATS)
    stride = kernel_size if stride is None or not as_tuple(stride) else stride
    sliding = window(2, kernel_size, stride, padding, dilation, ceil_mode)
    if any(pad > size // 2 for pad, size in zip(sliding.padding, sliding.kernel, strict=True)):
        raise RuntimeError(f"padding {padding} is more than half of kernel_size {kernel_size}")
    shape = (*input.shape[:-2], *sliding.output(input.shape[-2:]))
    result = fresh(input, shape, format=apparent_format(input))
    both = _max_pool.several([result, result.but(dtype=dtypes.int64)], input, window=sliding)
    return tuple(both) if return_indices else both[0]


@fused
def _max_pool_backward(grad: Tensor, indices: Tensor, *, size: Shape) -> Tensor:
    leading = grad.shape[: -len(size)]
    flat = grad.new_zeros(*leading, math.prod(size))
    flat.scatter_add_(-1, indices.flatten(len(leading)), grad.flatten(len(leading)))
    return flat.view(*leading, *size)


def _max_pool_gradient(
    grad: Tensor, results: list[Tensor], x_layout: Layout, window: Window
) -> Any:
    return _max_pool_backward(grad, results[1], size=x_layout.shape[-len(window.kernel) :])


@primitive(Kind.MOVES, x=_max_pool_gradient)
def _max_pool(x: Array, *, window: Window) -> tuple[Array, Array]:
    size = x.shape[-len(window.kernel) :]
    taps = tuple(range(-len(size), 0))
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    values = window.over(x, fill=lowest)
    places = window.over(np.arange(math.prod(size)).reshape(size), fill=-1)
    peak = values.max(taps, keepdims=True)
    wins = (values == peak) & (places >= 0)
    first_peak = np.where(wins, places, math.prod(size) - 1).min(taps, keepdims=True)
    last_nan = np.where(values != values, places, -1).max(taps, keepdims=True)
    return peak, np.where(peak != peak, last_nan, first_peak)


@op("nn.functional.", in_float32=True)
def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """The mean of each cell in a grid of `output_size`, in which None keeps a size.

    Of `n` cells over `size` inputs, cell `i` runs from ⌊i·size/n⌋ to ⌈(i+1)·size/n⌉.
    """
    if input.ndim not in (3, 4) or not input.shape[-2:].numel():
        raise RuntimeError(f"input must have 3 or 4 dims and an image, not {tuple(input.shape)}")
    if isinstance(output_size, tuple | list) and len(output_size) == 2:
        pairs = zip(output_size, input.shape[-2:], strict=True)
        output_size = [size if n is None else n for n, size in pairs]
    grid = per_dim("output_size", convert("output_size", output_size, "Ints"), 2, least=0)
    format = apparent_format(input)
    if grid == (1, 1):
        pooled = input.mean((-2, -1), keepdim=True)
    else:
        require(input.dtype, FLOATS)
        pooled = _cell_means(_cell_means(input, -1, grid[1]), -2, grid[0])
    return pooled if format is CONTIGUOUS else pooled.clone(memory_format=format)


def _cell_means(x: Tensor, dim: int, cells: int) -> Tensor:
    size = x.shape[dim]
    spans = [(i * size // cells, -(-(i + 1) * size // cells)) for i in range(cells)]
    means = [x.narrow(dim, start, end - start).mean(dim) for start, end in spans]
    return stack(means, dim) if means else x.narrow(dim, 0, 0).clone()
