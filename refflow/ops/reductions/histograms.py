"""Histograms. Each bin includes its left edge, and the last bin also includes its right edge."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from refflow.core.dispatch.arguments import convert
from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import decomposition
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.creation.ranges import linspace
from refflow.ops.reductions.searching import searchsorted
from refflow.ops.rules.blocks import few_pieces, narrow_to_piece
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.operands import FLOATS, INTEGERS, require, same_dtype, widened
from refflow.ops.rules.result_meta import contiguous_like


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Any


def _span(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[float, float]:
    """Returns the outer edges, by default the range of the data. Equal edges are moved apart."""
    if given is None:
        given = (x.min().item(), x.max().item()) if x.numel() and not x.is_meta else (0, 1)
    low, high = given
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise RuntimeError(f"the range [{low}, {high}] must be finite and ascending")
    return (low, high) if low < high else (low - margin, high + margin)


def _check_count(bins: int) -> int:
    if bins < 1:
        raise RuntimeError(f"bins must be at least 1, not {bins}")
    return bins


def occurrences(x: Tensor, bins: int) -> Tensor:
    """Counts how often each integer below `bins` occurs in a vector that has no others."""
    counts: Tensor = _occurrences(x, bins=bins)
    return counts


@decomposition(lambda x, bins: contiguous_like(x, (bins,), dtypes.int64), x=lambda: None)
def _occurrences(x: Tensor, *, bins: int) -> Tensor:
    places = x.long()
    return places.new_zeros(bins).index_add(0, places, places.new_ones(()).expand(places.shape))


@op(method=True, out=Out.EXACT)
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts the elements in equal bins from `min` to `max`.

    If `min` equals `max`, the bins span the data. An element's bin is `floor((x - min) * bins /
    (max - min))`, computed in its own dtype.
    """
    require(input.dtype, FLOATS)
    x = input.detach().permute(input._desc.memory_order[::-1]).flatten()
    span = _span(x, None if min == max and len(x) else (min, max), margin=1)
    low, high = (x.new_full((), end) for end in span)
    bins = _check_count(bins)

    def counted(x: Tensor) -> Tensor:
        places = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
        return occurrences(places.where((x >= low) & (x <= high), bins), bins + 1)[:bins]

    counts = [counted(narrow_to_piece(x, 0, piece)) for piece in few_pieces(x, len(x), len(x))]
    return functools.reduce(operator.add, counts).to(input.dtype)


@op(method=True, out=Out.EXACT)
def histogram(
    input: Tensor,
    bins: Tensor | int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """Computes a histogram of all elements. `bins` is the number of bins, or their edges."""
    if weight is not None and weight.shape != input.shape:
        raise RuntimeError(
            f"weight must have shape {tuple(input.shape)}, not {tuple(weight.shape)}"
        )
    flat = None if weight is None else weight.flatten()
    hist, (edges,) = histogramdd(input.reshape(input.numel(), 1), [bins], range, flat, density)
    return Histogram(hist, edges.clone())


@op()
def histogramdd(
    input: Tensor,
    bins: Any,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """Computes a multi-dimensional histogram of the points in the rows of `input`.

    It returns the counts, or the sums of `weight`, and the edges. For each coordinate, `bins` has a
    number of bins or their edges, and `range` has two outer edges. With `density` the result
    integrates to 1.
    """
    require(input.dtype, FLOATS)
    same_dtype(input=input, weight=weight)
    if input.ndim < 2 or (weight is not None and weight.shape != input.shape[:-1]):
        raise RuntimeError(
            f"input needs rows of points, and weight one value each: {tuple(input.shape)}"
        )
    coordinates = input.detach().flatten(0, -2).t().contiguous().unbind()
    bins = (
        convert("bins", bins, "int | Sequence[Tensor] | Sequence[int]")
        if not isinstance(bins, Tensor)
        else bins
    )
    grid = [bins] * len(coordinates) if isinstance(bins, int) else list(bins)
    if len(grid) != len(coordinates) or (range is not None and len(range) != 2 * len(grid)):
        raise RuntimeError(f"bins and range must describe {len(coordinates)} coordinates")
    spans = [None] * len(grid) if range is None else list(zip(range[::2], range[1::2], strict=True))
    edges = tuple(map(_edges, coordinates, grid, spans))

    shape = [len(each) - 1 for each in edges]
    points = len(coordinates[0]) if coordinates else input.shape[:-1].numel()
    weights = input.new_ones(()).expand(points) if weight is None else weight.detach().flatten()
    hist = input.new_zeros(shape, dtype=dtypes.accumulator(input.dtype))
    for piece in few_pieces(input, points, input.numel()):
        shares, places = narrow_to_piece(weights, 0, piece), []
        for whole, own in zip(coordinates, edges, strict=True):
            x = narrow_to_piece(whole, 0, piece)
            shares = shares.where((x >= own[0]) & (x <= own[-1]), 0)
            places.append((searchsorted(own, x, right=True) - 1).clamp(0, len(own) - 2))
        hist = hist + hist.new_zeros(shape).index_put(places, widened(shares), accumulate=True)
    hist = hist.to(input.dtype)
    if density:
        hist = hist / hist.sum()
        for dim, own in enumerate(edges):
            hist = hist / (own[1:] - own[:-1]).view(replace_dim([1] * len(shape), dim, -1))
    return Histogram(hist, edges)


def _edges(x: Tensor, bins: Tensor | int, span: Sequence[float] | None) -> Tensor:
    if isinstance(bins, int):
        return linspace(
            *_span(x, span, margin=0.5),
            _check_count(bins) + 1,
            dtype=x.dtype,
            device=x.device,
        )
    same_dtype(input=x, bins=bins)
    if bins.ndim != 1 or len(bins) < 2:
        raise RuntimeError(f"bins must be a vector of at least 2 edges, not {tuple(bins.shape)}")
    return bins


@op(method=True)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Counts how often each of 0, 1, 2, ... occurs, or sums the `weights` of its occurrences.

    >>> refflow.tensor([0, 2, 2, 3]).bincount()
    tensor([1, 0, 2, 1])
    """
    require(input.dtype, INTEGERS)
    if (
        input.ndim != 1
        or minlength < 0
        or (input.dtype.is_signed and len(input) and input.min() < 0)
    ):
        raise RuntimeError(
            f"input must be a 1D tensor of integers >= 0, and minlength ({minlength}) must be >= 0"
        )
    if weights is not None and weights.shape != input.shape:
        raise RuntimeError(
            f"weights must have shape {tuple(input.shape)}, not {tuple(weights.shape)}"
        )
    bins = max(int(input.max()) + 1 if len(input) else 0, minlength)
    if weights is None or not len(input):
        return occurrences(input, bins)
    weights = weights if weights.dtype is dtypes.float32 else weights.double()
    return weights.new_zeros(bins).index_add(0, input.long(), weights)
