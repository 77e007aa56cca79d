"""Order statistics: the k-th value, medians, quantiles and modes."""

from __future__ import annotations

import math
from typing import Any

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.creation.ranges import arange
from refflow.ops.pointwise import rounding
from refflow.ops.reductions.extrema import ValuesAndIndices, shared_among_ties
from refflow.ops.rules.blocks import cat_pieces, few_pieces
from refflow.ops.rules.dims import (
    at_least_1d,
    reduced_dims,
    reduced_shape,
    replace_dim,
    size_along,
    wrap_dim,
)
from refflow.ops.rules.operands import FLOATS, INTEGERS, REALS, constant, require, same_dtype
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like
from refflow.ops.rules.transforms import all_true
from refflow.ops.shape.joining import cat


def _check_rows(x: Tensor, dim: int) -> int:
    dim = wrap_dim(dim, x)
    if not size_along(x, dim):
        raise IndexError(f"dim {dim} of shape {tuple(x.shape)} is empty")
    return dim


def _values_at(x: Tensor, dim: int, indices: Tensor, keepdim: bool) -> ValuesAndIndices:
    pair = (each if keepdim else each.squeeze(dim) for each in (x.gather(dim, indices), indices))
    return ValuesAndIndices(*(each.clone(memory_format=CONTIGUOUS) for each in pair))


@decomposition(lambda x, ranks, dim: contiguous_like(ranks, ranks.shape), x=lambda: None)
def _index_of_rank(x: Tensor, ranks: Tensor, *, dim: int) -> Tensor:
    """Returns the indices of the elements that sorting would move to `ranks`.

    A kernel can find a few of them without sorting the rest.
    """
    return x.argsort(dim).gather(dim, ranks)


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """Returns the `k`-th smallest value along `dim`, and its index.

    `k` counts from 1, and NaN sorts last.
    """
    require(input.dtype, INTEGERS + FLOATS)
    dim = _check_rows(input, dim)
    if not 1 <= k <= size_along(input, dim):
        raise RuntimeError(f"k {k} is out of range for dim {dim} of size {size_along(input, dim)}")
    shape = replace_dim(input.shape, dim, 1) if input.ndim else ()
    ranks = input.new_full(shape, k - 1, dtype=dtypes.int64)
    return _values_at(input, dim, _index_of_rank(input, ranks, dim=dim), keepdim)


@op(method=True, out=Out.EXACT)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Returns the median, and with `dim` also its index.

    Of two middle values the lower is chosen. If any element is NaN, the median is NaN.

    >>> refflow.tensor([4, 1, 3, 2]).median()
    tensor(2)
    """
    return _median(input, dim, keepdim, skips_nan=False)


@op(method=True, out=Out.EXACT)
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Computes `median` of the values that are not NaN."""
    return _median(input, dim, keepdim, skips_nan=True)


def _median(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    require(x.dtype, INTEGERS + FLOATS)
    if dim is None:
        if not x.numel():
            return x.sum(dtype=x.dtype) + constant(math.nan, x.dtype)
        value = _median(x.detach().flatten(), 0, False, skips_nan).values
        return _shared_value(contiguous_like(x, ()), x, value)
    dim = _check_rows(x, dim)
    numbers = (x == x).sum(dim, keepdim=True)  # NaNs are sorted after these.
    rank = (numbers - 1).clamp(min=0) // 2
    if not skips_nan:
        rank = rank.where(numbers == size_along(x, dim), numbers)
    return _values_at(x, dim, _index_of_rank(x, rank, dim=dim), keepdim)


@primitive(
    Rounding.EXACT,
    x=lambda grad, x, result: shared_among_ties(grad, x, result, tuple(range(x.ndim))),
)
def _shared_value(x: Array, value: Array) -> Array:
    """Returns `value`, and shares the gradient among the elements of `x` that equal it."""
    return value


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """Returns the most frequent value along `dim`, and its last index.

    If several values are equally frequent, the smallest is chosen.
    """
    require(input.dtype, REALS)
    dim, x = _check_rows(input, dim), at_least_1d(input)
    lines = x.detach().movedim(dim, -1)
    if lines.ndim == 1:
        indices = _last_of_longest_run(lines)
    else:
        parts = [lines[piece] for piece in few_pieces(x, len(lines), x.numel())]
        indices = cat_pieces([*map(_last_of_longest_run, parts)], 0).movedim(-1, dim)
    return _values_at(input, dim, indices if input.ndim else indices[0], keepdim)


def _last_of_longest_run(lines: Tensor) -> Tensor:
    values, order = lines.sort()
    seen = arange(values.shape[-1], device=lines.device).expand(values.shape)
    is_first = (values != values.roll(1, -1)) | (seen == 0)
    run_lengths = seen - seen.where(is_first, 0).cummax(-1).values
    return order.gather(-1, run_lengths.argmax(-1, keepdim=True))


@op(method=True, out=Out.EXACT)
def quantile(
    input: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Computes the `q`-th quantile, the value at rank `q * (n - 1)`.

    Between two ranks, `interpolation` chooses "linear", "lower", "higher", "midpoint" or "nearest".
    A vector `q` adds a dim in front. If any element is NaN, the result is NaN.
    """
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=False)


@op(method=True, out=Out.EXACT)
def nanquantile(
    input: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Computes `quantile` of the values that are not NaN."""
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=True)


_ROUNDINGS = {"lower": rounding.floor, "higher": rounding.ceil, "nearest": rounding.round}


def _quantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None,
    keepdim: bool,
    interpolation: str,
    skips_nan: bool,
) -> Tensor:
    quantiles = _checked_quantiles(x, q, interpolation)
    rows = x.flatten() if dim is None else at_least_1d(x).movedim(wrap_dim(dim, x), -1)
    size, numbers = rows.shape[-1], (rows == rows).sum(-1, keepdim=True)

    def at(ranks: Tensor) -> Tensor:
        return rows.gather(-1, _index_of_rank(rows, ranks.long(), dim=rows.ndim - 1))

    rank = quantiles.flatten() * (numbers - 1).clamp(min=0)
    if not skips_nan:
        rank = rank.where(numbers == size, size - 1)  # The last rank holds a NaN.
    if interpolation in _ROUNDINGS:
        found = at(_ROUNDINGS[interpolation](rank))
    else:
        below, above = at(cat([rank.floor(), rank.ceil()], -1)).tensor_split(2, -1)
        found = below.lerp(above, 0.5 if interpolation == "midpoint" else rank - rank.floor())
    shape = reduced_shape(x.shape, reduced_dims(dim, x), keepdim)
    return found.movedim(-1, 0).reshape(quantiles.shape + shape)


def _checked_quantiles(x: Tensor, q: Tensor | float, interpolation: str) -> Tensor:
    if interpolation not in ("linear", "midpoint", *_ROUNDINGS):
        raise RuntimeError(f"interpolation {interpolation!r} is unknown")
    if not x.numel() or x.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(
            f"input must be non-empty float32 or float64, not {x.dtype.name} {tuple(x.shape)}"
        )
    quantiles = q if isinstance(q, Tensor) else x.new_full((), q)
    same_dtype(input=x, q=quantiles)
    is_valid = all_true((q >= 0) & (q <= 1)) if isinstance(q, Tensor) else 0 <= q <= 1
    if quantiles.ndim > 1 or not is_valid:
        raise RuntimeError(f"q must be a number or a vector in [0, 1], not {q!r}")
    return quantiles


@op(method=True, out=Out.EXACT)
def msort(input: Tensor) -> Tensor:
    """Sorts along dim 0, and returns only the values."""
    return input.sort(0).values
