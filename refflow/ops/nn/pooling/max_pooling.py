"""Max pooling by a sliding window over the last one, two or three dims. The batch is optional."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.core.tensor.storage import Array
from refflow.ops.nn.images import check_image, image_format, in_format
from refflow.ops.rules.blocks import blocks
from refflow.ops.rules.operands import FLOATS, INTEGERS, require
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like, suggest_memory_format
from refflow.ops.rules.windows import Window, pooling_window, window


@op("nn.functional.", aliases=["max_pool1d"])
def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Takes the maximum of sliding windows over the last dim. See `max_pool2d`."""
    both = max_pool(input, pooling_window(1, kernel_size, stride, padding, dilation, ceil_mode))
    return both if return_indices else in_format(both[0])


@op("nn.functional.", aliases=["max_pool2d"])
def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Takes the maximum of each sliding window. By default the windows do not overlap.

    Padding is never selected. An index counts along the flattened image, and is that of the first
    of equal values, or of the last NaN.

    >>> F.max_pool2d(refflow.arange(8.0).view(1, 2, 4), 2)
    tensor([[[5., 7.]]])
    """
    both = max_pool(input, pooling_window(2, kernel_size, stride, padding, dilation, ceil_mode))
    return both if return_indices else both[0]


@op("nn.functional.", aliases=["max_pool3d"])
def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Takes the maximum of sliding windows over the last three dims. See `max_pool2d`."""
    both = max_pool(input, pooling_window(3, kernel_size, stride, padding, dilation, ceil_mode))
    return both if return_indices else both[0]


@op("nn.functional.", aliases=["max_pool1d_with_indices"])
def max_pool1d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes `max_pool1d` and its indices, whatever `return_indices` says."""
    return max_pool(input, pooling_window(1, kernel_size, stride, padding, dilation, ceil_mode))


@op("nn.functional.")
def max_pool2d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes `max_pool2d` and its indices, whatever `return_indices` says."""
    return max_pool(input, pooling_window(2, kernel_size, stride, padding, dilation, ceil_mode))


@op("nn.functional.")
def max_pool3d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes `max_pool3d` and its indices, whatever `return_indices` says."""
    return max_pool(input, pooling_window(3, kernel_size, stride, padding, dilation, ceil_mode))


def max_pool(x: Tensor, sliding: Window) -> tuple[Tensor, Tensor]:
    rank = len(sliding.kernel)
    check_image(x, rank)
    require(x.dtype, INTEGERS + FLOATS)
    shape = x._desc.shape
    result = pooled_meta(x, shape[:-rank] + sliding.output(shape[-rank:]), rank)
    values, indices = _max_pool.several(
        [result, result.replace(dtype=dtypes.int64)], x, window=sliding
    )
    return values, indices


def pooled_meta(x: Tensor, shape: Shape, rank: int) -> TensorMeta:
    """Describes a result that is channels-last if `x` is.

    A signal counts as an image of one row.
    """
    if x._desc.is_row_major:
        return contiguous_like(x, shape)
    if rank == 1 and suggest_memory_format(x.unsqueeze(-2)) is not CONTIGUOUS:
        return dense(shape, x.dtype, x.device, order=(1, 2, 0))
    if (rank, x.ndim) == (3, 4) and not x.is_contiguous() and x.movedim(0, -1).is_contiguous():
        # A single volume, without a batch.
        return dense(shape, x.dtype, x.device, order=(0, 3, 2, 1))
    return contiguous_like(x, shape, format=image_format(x, rank))


def _image_of_gradient(grad: Tensor, indices: Tensor, *, size: Shape, window: Window) -> TensorMeta:
    return contiguous_like(
        grad, (*grad.shape[: -len(size)], *size), format=image_format(indices, len(size))
    )


@decomposition(_image_of_gradient)
def _max_pool_backward(grad: Tensor, indices: Tensor, *, size: Shape, window: Window) -> Tensor:
    """Sends each gradient to its index. With the `window`, a kernel can gather them instead."""
    leading = grad.shape[: -len(size)]
    flat = grad.new_zeros(*leading, math.prod(size))
    flat.scatter_add_(-1, indices.flatten(len(leading)), grad.flatten(len(leading)))
    return in_format(flat.view(*leading, *size), image_format(indices, len(size)))


def _max_pool_gradient(
    grad: Tensor, other_results: list[Tensor], x_meta: TensorMeta, window: Window
) -> Any:
    (indices,) = other_results
    return _max_pool_backward(
        grad, indices, size=x_meta.shape[-len(window.kernel) :], window=window
    )


@primitive(Rounding.EXACT, piecewise_linear=True, x=_max_pool_gradient)
def _max_pool(x: Array, *, window: Window) -> tuple[Array, Array]:
    size = x.shape[-len(window.kernel) :]
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    places = window.over(np.arange(math.prod(size)).reshape(size), fill=-1)
    values = window.over(x, fill=lowest)
    every = blocks(window.kernel, terms=values.size, room=x.size)
    return window_maxima(((values[..., *taps], places[..., *taps]) for taps in every), size)


def window_maxima(parts: Iterable[tuple[Array, Array]], size: Shape) -> tuple[Array, Array]:
    """Returns each window's maximum and its index in an image of `size`.

    Each part has the values and the indices of one block of taps, which are its last dims.
    """
    return functools.reduce(_higher, (_highest(values, places, size) for values, places in parts))


def _highest(values: Array, places: Array, size: Shape) -> tuple[Array, Array]:
    rank = len(size)

    def taps_first(windows: Array) -> Array:  # NumPy is slow to reduce over a short last dim.
        moved = np.moveaxis(windows, range(-rank, 0), range(rank))
        return np.ascontiguousarray(moved).reshape(-1, *moved.shape[rank:])

    places = places.reshape((1,) * (values.ndim - places.ndim) + places.shape)
    values, places = taps_first(values), taps_first(places)
    peak = values.max(0)
    first_peak = np.where((values == peak) & (places >= 0), places, math.prod(size) - 1).min(0)
    last_nan = np.where(values != values, places, -1).max(0)
    return peak, np.where(peak != peak, last_nan, first_peak)


def _higher(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    (peak, place), (rival, rival_place) = earlier, later
    loses = (rival > peak) | (rival != rival) | ((rival == peak) & (rival_place < place))
    return np.maximum(peak, rival), np.where(loses, rival_place, place)


@op("nn.functional.")
def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Undoes max pooling over the last dim. See `max_unpool2d`."""
    sliding = window(1, kernel_size, kernel_size if stride is None else stride, padding, 1)
    return _unpool(input, indices, sliding, output_size)


@op("nn.functional.")
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Puts each element back where `max_pool2d` found it, in an image of zeros.

    By default it is the smallest image that pools to the size of `input`.
    """
    sliding = window(2, kernel_size, kernel_size if stride is None else stride, padding, 1)
    return _unpool(input, indices, sliding, output_size)


@op("nn.functional.")
def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Undoes max pooling over the last three dims. See `max_unpool2d`."""
    sliding = window(3, kernel_size, kernel_size if stride is None else stride, padding, 1)
    return _unpool(input, indices, sliding, output_size)


def _unpool(x: Tensor, indices: Tensor, sliding: Window, wanted: Sequence[int] | None) -> Tensor:
    rank = len(sliding.kernel)
    check_image(x, rank)
    size = sliding.input(x.shape[-rank:])
    if wanted is not None:
        wanted = tuple(wanted[2:] if len(wanted) == rank + 2 else wanted)
        if len(wanted) != rank or (np.abs(np.subtract(wanted, size)) >= sliding.stride).any():
            raise ValueError(
                f"output_size {wanted} must differ from {size} by less than the stride "
                f"{sliding.stride}"
            )
        size = wanted
    if min(size) < 0:
        raise ValueError(f"the result would have the negative size {size}")
    if indices.dtype is not dtypes.int64 or indices.shape != x.shape:
        raise RuntimeError(
            f"indices must be int64 of shape {tuple(x.shape)}, "
            f"not {indices.dtype.name} of shape {tuple(indices.shape)}"
        )
    require(x.dtype, FLOATS)
    leading = x.shape[:-rank]
    flat = x.new_zeros(*leading, math.prod(size)).scatter(
        -1, indices.flatten(-rank), x.flatten(-rank)
    )
    return in_format(
        flat.view(*leading, *size), suggest_memory_format(x) if rank == 2 else CONTIGUOUS
    )
