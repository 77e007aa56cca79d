"""Adaptive and fractional max pooling, whose unevenly spaced windows give a chosen output size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.function_modes import exportable
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, copy, primitive
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.nn.images import check_image, positions
from refflow.ops.nn.pooling.average_pooling import cell_taps
from refflow.ops.nn.pooling.max_pooling import max_pool, pooled_meta, window_maxima
from refflow.ops.random.uniform_and_normal import rand
from refflow.ops.rules.blocks import blocks
from refflow.ops.rules.operands import FLOATS, require, same_dtype
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.rules.windows import grid_size, per_dim, widest_cell, window
from refflow.ops.shape.views import piecewise_linear


@op("nn.functional.adaptive_max_pool1d")
def functional_adaptive_max_pool1d(
    input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """Applies adaptive max pooling over the last dim. See `adaptive_max_pool2d`."""
    both = _adaptive(input, output_size, 1)
    return both if return_indices else both[0]


@op("nn.functional.")
def adaptive_max_pool1d_with_indices(
    input: Tensor, output_size: Any, return_indices: bool = False
) -> tuple[Tensor, Tensor]:
    """Computes `adaptive_max_pool1d` and its indices, whatever `return_indices` says."""
    return _adaptive(input, output_size, 1)


@op("nn.functional.")
def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Takes the maximum of each cell in a grid of `output_size`.

    The cells are those of `adaptive_avg_pool2d`, and the indices count as in `max_pool2d`.
    """
    both = _adaptive(input, output_size, 2)
    return both if return_indices else both[0]


@op("nn.functional.")
def adaptive_max_pool2d_with_indices(
    input: Tensor, output_size: Any, return_indices: bool = False
) -> tuple[Tensor, Tensor]:
    """Computes `adaptive_max_pool2d` and its indices, whatever `return_indices` says."""
    return _adaptive(input, output_size, 2)


@op("nn.functional.")
def adaptive_max_pool3d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Applies adaptive max pooling over the last three dims. See `adaptive_max_pool2d`."""
    both = _adaptive(input, output_size, 3)
    return both if return_indices else both[0]


@op("nn.functional.")
def adaptive_max_pool3d_with_indices(
    input: Tensor, output_size: Any, return_indices: bool = False
) -> tuple[Tensor, Tensor]:
    """Computes `adaptive_max_pool3d` and its indices, whatever `return_indices` says."""
    return _adaptive(input, output_size, 3)


@op()
def adaptive_max_pool1d(input: Tensor, output_size: Ints) -> tuple[Tensor, Tensor]:
    """Computes `nn.functional.adaptive_max_pool1d` and its indices."""
    return _adaptive(input, output_size, 1)


def _members(x: Tensor, size: int, count: int) -> Tensor:
    """Lists the inputs of each cell. A short cell repeats its last one."""
    sources = cell_taps(meta=contiguous_like(x, (count, widest_cell(size, count))), size=size)[0]
    members: Tensor = sources.where(sources < size, 0).cummax(1).values
    return members


@exportable
def _adaptive(x: Tensor, output_size: Any, rank: int) -> tuple[Tensor, Tensor]:
    grid = grid_size(output_size, x.shape, rank)
    check_image(x, rank)
    require(x.dtype, FLOATS)
    pairs = list(zip(x.shape[-rank:], grid, strict=True))
    if rank < 3 and all(count and size % count == 0 for size, count in pairs):
        cell = tuple(size // count for size, count in pairs)
        return max_pool(x, window(rank, cell, cell, 0, 1))
    members = [_members(x, size, count) for size, count in pairs]
    values, indices = _largest(x, members)
    if rank == 3:
        return values, indices
    result = pooled_meta(x, values.shape, rank)
    return copy(result, values), copy(result.replace(dtype=dtypes.int64), indices)


@op("nn.functional.")
def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """Applies max pooling with random, uneven strides, to reach any output size or ratio.

    Each channel of each sample draws one uniform `u` per dim. With `a` as the mean stride, its
    window `i` starts at ⌊(i + u)·a⌋ - ⌊u·a⌋, and its last one ends with the image.
    """
    both = _fractional(2, input, kernel_size, output_size, output_ratio, _random_samples)
    return both if return_indices else both[0]


@op("nn.functional.")
def fractional_max_pool2d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `fractional_max_pool2d` and its indices, whatever `return_indices` says."""
    return _fractional(2, input, kernel_size, output_size, output_ratio, _random_samples)


@op("nn.functional.")
def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """Applies fractional max pooling over the last three dims. See `fractional_max_pool2d`."""
    both = _fractional(3, input, kernel_size, output_size, output_ratio, _random_samples)
    return both if return_indices else both[0]


@op("nn.functional.")
def fractional_max_pool3d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `fractional_max_pool3d` and its indices, whatever `return_indices` says."""
    return _fractional(3, input, kernel_size, output_size, output_ratio, _random_samples)


def _fractional(
    rank: int,
    x: Tensor,
    kernel_size: Ints,
    output_size: Ints | None,
    ratio: float | Sequence[float] | None,
    samples: Tensor | None,
) -> tuple[Tensor, Tensor]:
    check_image(x, rank)
    if output_size is None:
        if ratio is None or np.size(ratio) not in (1, rank):
            raise ValueError(
                f"needs output_size, or 1 or {rank} floats as output_ratio, not {ratio}"
            )
        output_size = [int(size) for size in np.multiply(x.shape[-rank:], ratio)]
    kernel = per_dim("kernel_size", kernel_size, rank, least=1)
    output = per_dim("output_size", output_size, rank, least=0)
    spare = np.subtract(x.shape[-rank:], kernel) - output
    if spare.min() < (-1 if rank == 2 else 0):
        raise RuntimeError(
            f"kernel_size {kernel} and output_size {output} are too large for {tuple(x.shape)}"
        )
    require(x.dtype, FLOATS)
    draws = _draws(x, rank, samples).unbind(-1)
    # With two dims, the draw for the width comes first.
    draws = draws[::-1] if rank == 2 else draws
    members = [
        _starts(u, x.shape[dim] - kernel[dim], output[dim]).unsqueeze(-1)
        + positions(kernel[dim], x)
        for dim, u in enumerate(draws, -rank)
    ]
    return _largest(x, members)


def _draws(x: Tensor, rank: int, given: Tensor | None) -> Tensor:
    """Returns a uniform number in [0, 1) for each dim of each channel of each sample."""
    leading = x.shape[:-rank]
    shape = leading[:-1].numel(), leading[-1], rank
    if given is None:
        return rand(*leading, rank, dtype=x.dtype, device=x.device)
    same_dtype(input=x, _random_samples=given)
    if given.shape[1:] != shape[1:] or given.shape[0] < shape[0]:
        raise RuntimeError(f"_random_samples must have shape {shape}, not {tuple(given.shape)}")
    return given.detach()[: shape[0]].reshape(*leading, rank)


def _starts(u: Tensor, last: int, total: int) -> Tensor:
    """Returns the start of each of `total` windows, of which the last starts at `last`."""
    return _fractional_starts(
        contiguous_like(u, (*u.shape, total), dtypes.int64),
        u,
        last=last,
        total=total,
        dtype=u.dtype,
    )


@primitive(Rounding.EXACT)
def _fractional_starts(u: Array, *, last: int, total: int, dtype: dtypes.dtype) -> Array:
    def rounded(values: Any) -> Array:
        return arrays.cast(arrays.cast(np.asarray(values), dtype), dtypes.float64)

    stride = rounded(rounded(last) / rounded(max(total - 1, 1)))
    reached = rounded(rounded(np.arange(total) + u[..., None]) * stride).astype(np.int64)
    starts = (reached - reached[..., :1]).clip(0, last)
    starts[..., -1] = last
    return np.asarray(starts)


def _largest(x: Tensor, members: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each box's maximum and its index.

    For each dim, `members` is (..., boxes, their inputs).
    """
    rank = len(members)
    shape = (*x.shape[:-rank], *(each.shape[-2] for each in members))
    indices = _box_argmax(contiguous_like(x, shape, dtypes.int64), x.detach(), members)
    return piecewise_linear(x).flatten(-rank).gather(-1, indices.flatten(-rank)).view(
        shape
    ), indices


@primitive(Rounding.EXACT)
def _box_argmax(x: Array, members: list[Array]) -> Array:
    rank = len(members)
    leading, size = x.shape[:-rank], x.shape[-rank:]
    planes = np.arange(math.prod(leading)).reshape(*leading, *[1] * (2 * rank))
    flat = x.reshape(-1, math.prod(size))

    def under(taps: Sequence[slice]) -> tuple[Array, Array]:
        coordinates = []  # Each broadcasts to (*leading, *boxes, *their inputs).
        for dim, each in enumerate(members):
            others = [other - 2 * rank for other in range(2 * rank) if other % rank != dim]
            coordinates.append(np.expand_dims(each[..., taps[dim]], others))
        places = np.ravel_multi_index(coordinates, size)
        return flat[planes, places], places

    boxes = planes.size * math.prod(each.shape[-2] for each in members)
    kernel = tuple(each.shape[-1] for each in members)
    every = blocks(kernel, terms=boxes * math.prod(kernel), room=x.size)
    return window_maxima(map(under, every), size)[1]
