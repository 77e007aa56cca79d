"""Pooling regions of interest to a fixed size, by cutting each region into a grid of bins."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.ops.nn.images import in_format, positions
from refflow.ops.rules.blocks import cat_pieces, pieces
from refflow.ops.rules.operands import FLOATS, require, same_dtype, widened
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.rules.windows import per_dim
from refflow.ops.shape.joining import cat, stack

_MOST_SAMPLES = 1 << 16  # This limit is for each side of a region.


def _regions(x: Tensor, boxes: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the image of each box, its scaled top and bottom, and its left and right."""
    if x.ndim != 4 or 0 in x.shape[2:] or boxes.shape[1:] != (5,):
        raise RuntimeError(
            "input must be a batch of images with pixels, and boxes must have the shape (n, 5), "
            f"but the shapes are {tuple(x.shape)} and {tuple(boxes.shape)}"
        )
    require(x.dtype, FLOATS)
    same_dtype(input=x, boxes=boxes)
    boxes = widened(boxes.detach())
    images = positions(x.shape[0], x).index_select(0, boxes[:, 0].long())  # This checks the range.
    return images, boxes[:, 2::2] * scale, boxes[:, 1::2] * scale


@op("vision.", in_float32=True)
def roi_align(
    input: Tensor,
    boxes: Tensor,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Averages bilinear samples over each bin of each box, as Mask R-CNN does.

    Each row of `boxes` is (image, x1, y1, x2, y2), and `spatial_scale` converts it to pixels. A bin
    has `sampling_ratio` samples along each side, or by default about one for each pixel. A sample
    counts as 0 if it is more than one pixel outside the image. With `aligned`, pixel centres lie at
    halves. Without it they lie at whole numbers, and a box is at least one pixel wide. The boxes
    get no gradient.

    >>> image, box = refflow.arange(4.0).view(1, 1, 2, 2), refflow.tensor([[0.0, 0, 0, 2, 2]])
    >>> refflow.vision.roi_align(image, box, (1, 2), aligned=True)
    tensor([[[[1., 2.]]]])
    """
    images, *spans = _regions(input, boxes, spatial_scale)
    bins = per_dim("output_size", output_size, 2, least=1)
    rows, columns = (
        _taps(span, count, size, sampling_ratio, aligned)
        for span, count, size in zip(spans, bins, input.shape[2:], strict=True)
    )
    return in_format(_sum_taps(input, images, *rows, *columns))


def _taps(span: Tensor, bins: int, size: int, ratio: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Returns the pixels that are read along one dim, and their weights, as (boxes, bins, taps).

    The pixel is -1 for a sample outside the image, and where a box has fewer samples than others.
    """
    start, end = (span - 0.5 * aligned)[:, None, None].unbind(-1)
    width = (end - start if aligned else (end - start).clamp(min=1)) / bins
    samples = width.new_full((), ratio) if ratio > 0 else width.ceil()
    most = ratio if ratio > 0 else samples.max().item() if len(span) else 1
    if not most * bins <= _MOST_SAMPLES:
        raise RuntimeError(f"a box needs {most * bins} samples a side, above {_MOST_SAMPLES}")
    steps = positions(int(max(most, 1)), span).to(span.dtype)
    points = start + positions(bins, span)[:, None] * width + (steps + 0.5) * width / samples
    is_skipped = (points < -1) | (points > size) | (steps >= samples)
    points = points.masked_fill(is_skipped, 0).clamp(0, size - 1)
    below = points.floor().nan_to_num()
    pixels = cat([below, (below + 1).clamp(max=size - 1)], -1).long()
    weights = cat([1 - (points - below), points - below], -1) / samples.clamp(min=1)
    return pixels.masked_fill(cat([is_skipped] * 2, -1), -1), weights


def _terms(
    grad_or_x: Tensor, shape: Shape, images: Tensor, *taps: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yields some boxes at a time, with each term's pixel, its weight, and whether it is read.

    These have the shape (boxes, bins down, taps down, bins across, taps across).
    """
    count, channels = images.shape[0], shape[1]
    down, across = taps[0].shape[1:], taps[2].shape[1:]
    room = math.prod(shape) + count * channels * down[0] * across[0]
    for boxes in pieces(grad_or_x, count, count * channels * math.prod(down + across), room):
        rows, row_weights = (each[boxes, :, :, None, None] for each in taps[:2])
        columns, column_weights = (each[boxes, None, None] for each in taps[2:])
        is_read = (rows >= 0) & (columns >= 0)
        pixels = (images[boxes, None, None, None, None] * shape[2] + rows) * shape[3] + columns
        yield boxes, pixels.where(is_read, 0), row_weights * column_weights, is_read


@decomposition(lambda grad, *_, shape: contiguous_like(grad, shape))
def _sum_taps_backward(
    grad: Tensor,
    images: Tensor,
    rows: Tensor,
    row_weights: Tensor,
    columns: Tensor,
    column_weights: Tensor,
    *,
    shape: Shape,
) -> Tensor:
    """Adds the gradient of each bin to the pixels that it read."""
    total = grad.new_zeros(shape[1], shape[0] * shape[2] * shape[3])
    taps = rows, row_weights, columns, column_weights
    for boxes, pixels, weights, is_read in _terms(grad, shape, images, *taps):
        terms = (grad[boxes, :, :, None, :, None].transpose(0, 1) * weights).where(is_read, 0)
        total = total.index_add(1, pixels.flatten(), terms.flatten(1))
    return in_format(total.view(shape[1], shape[0], *shape[2:]).transpose(0, 1))


@decomposition(
    lambda x, images, rows, _, columns, __: contiguous_like(
        x, (images.shape[0], x.shape[1], rows.shape[1], columns.shape[1])
    ),
    x=lambda grad, images, rows, row_weights, columns, column_weights, x_meta: _sum_taps_backward(
        grad, images, rows, row_weights, columns, column_weights, shape=tuple(x_meta.shape)
    ),
)
def _sum_taps(
    x: Tensor,
    images: Tensor,
    rows: Tensor,
    row_weights: Tensor,
    columns: Tensor,
    column_weights: Tensor,
) -> Tensor:
    """Adds up, for each bin, the weighted pixel at every pair of its row taps and column taps."""
    planes, taps = x.transpose(0, 1).flatten(1), (rows, row_weights, columns, column_weights)
    sums = [
        (planes[:, pixels] * weights).where(is_read, 0).sum((3, 5))
        for _, pixels, weights, is_read in _terms(x, x.shape, images, *taps)
    ]
    return in_format(cat_pieces(sums, 1).transpose(0, 1))


@op("vision.")
def roi_pool(
    input: Tensor,
    boxes: Tensor,
    output_size: Ints,
    spatial_scale: float = 1.0,
    *,
    return_indices: bool = False,
) -> Any:
    """Takes the largest pixel in each bin of each box, as Fast R-CNN does.

    `boxes` is as for `roi_align`. Their corners are rounded to pixels, which they include. A bin
    gives 0 if it lies outside the image or holds only NaN. `return_indices` adds each result's
    position in its flattened image, which is -1 for such a bin.

    >>> image, box = refflow.arange(4.0).view(1, 1, 2, 2), refflow.tensor([[0.0, 0, 0, 1, 1]])
    >>> refflow.vision.roi_pool(image, box, (1, 2))
    tensor([[[[2., 3.]]]])
    """
    images, *spans = _regions(input, boxes, spatial_scale)
    bins, (_, channels, height, width) = per_dim("output_size", output_size, 2, 1), input.shape
    rows, columns = map(_edges, spans, bins, (height, width))
    result = contiguous_like(input, (boxes.shape[0], channels, *bins), dtypes.int64)
    indices = _bin_argmax(result, input.detach(), images, rows, columns)
    planes = images[:, None] * channels + positions(channels, input)
    places = planes[:, :, None, None] * (height * width) + indices.clamp(min=0)
    peaks = input.flatten()[places].where(indices >= 0, 0)
    return (peaks, indices.int()) if return_indices else peaks


def _edges(span: Tensor, bins: int, size: int) -> Tensor:
    """Returns the first pixel of each bin along one dim and its end, as (boxes, bins, 2)."""
    whole = span.trunc()
    first, last = (whole + (2 * (span - whole)).trunc())[:, None].unbind(-1)  # Halves round away.
    width, steps = (last - first + 1).clamp(min=1) / bins, positions(bins, span)
    edges = stack([(steps * width).floor() + first, ((steps + 1) * width).ceil() + first], -1)
    return edges.nan_to_num().clamp(0, size).long()


@primitive(Rounding.EXACT)
def _bin_argmax(x: Array, images: Array, rows: Array, columns: Array) -> Array:
    """Finds the first largest pixel of each bin that is not NaN."""
    found = np.full((len(images), x.shape[1], rows.shape[1], columns.shape[1]), -1)
    places = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])
    for box, i, j in np.ndindex(len(images), *found.shape[2:]):
        area = slice(*rows[box, i]), slice(*columns[box, j])
        if places[area].size:
            pixels = x[images[box], :, *area].reshape(x.shape[1], -1)
            is_peak = pixels == np.fmax.reduce(pixels, 1, keepdims=True)
            found[box, :, i, j] = np.where(is_peak.any(1), places[area].flat[is_peak.argmax(1)], -1)
    return found
