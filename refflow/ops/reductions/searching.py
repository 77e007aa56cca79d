"""Binary search, membership tests and unique values."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.promotion import result_type
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import FLOATS, INTEGERS, REALS, promoted, require, to_dtype
from refflow.ops.rules.result_meta import common_device, contiguous_like
from refflow.ops.shape.joining import cat


@op(out=Out.EXACT)
def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Finds the index at which each value would be inserted to keep its row sorted.

    A value goes before the elements that equal it, or after them with `right`. A 1-d sequence
    serves all values. `sorter` holds the indices that sort an unsorted sequence.

    >>> refflow.searchsorted(refflow.tensor([10, 20, 30]), refflow.tensor([20, 25]))
    tensor([1, 2])
    """
    if side not in (None, "left", "right") or (side == "left" and right):
        raise RuntimeError(f"side must be 'left' or 'right', and agree with right; got {side!r}")
    dtype = result_type(sorted_sequence, input)
    require(dtype, INTEGERS + FLOATS)
    rows, values = sorted_sequence.to(dtype), to_dtype(input, dtype)
    if rows.ndim != 1 and (
        not rows.ndim or values.ndim != rows.ndim or rows.shape[:-1] != values.shape[:-1]
    ):
        raise RuntimeError(
            f"sorted_sequence of shape {tuple(rows.shape)} must be a vector, or match input of "
            f"shape {tuple(values.shape)} except in the last dim"
        )
    if sorter is not None:
        if sorter.shape != rows.shape or sorter.dtype is not dtypes.int64:
            raise RuntimeError(f"sorter must be int64 of shape {tuple(rows.shape)}")
        rows = rows.gather(-1, sorter)
    result = contiguous_like(rows, values.shape, dtypes.int32 if out_int32 else dtypes.int64)
    return _bisect(result, rows, values, right=right or side == "right")


@primitive(Rounding.EXACT)
def _bisect(rows: Array, values: Array, *, right: bool) -> Array:
    """Runs a binary search for all values at once. A NaN on either side moves it to the right."""
    values = values.reshape(*rows.shape[:-1], -1)
    low, high = np.zeros(values.shape, int), np.full(values.shape, rows.shape[-1])
    while (is_open := low < high).any():
        middle = np.minimum((low + high) // 2, rows.shape[-1] - 1)
        met = np.take_along_axis(rows, middle, -1)
        goes_left = met > values if right else met >= values
        low = np.where(is_open & ~goes_left, middle + 1, low)
        high = np.where(is_open & goes_left, middle, high)
    return low


@op(out=Out.EXACT)
def bucketize(
    input: Tensor | Number,
    boundaries: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
) -> Tensor:
    """Returns the index of the bucket that each value falls into, given sorted `boundaries`."""
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries must be 1D, not of shape {tuple(boundaries.shape)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@op(out=Out.EXACT)
def isin(
    elements: Tensor | Number,
    test_elements: Tensor | Number,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Tensor:
    """Returns whether each of `elements` occurs in `test_elements`. NaN matches nothing."""
    for each in (elements, test_elements):
        if result_type(each).category not in INTEGERS + FLOATS:
            raise RuntimeError(
                f"operands must be integer or floating, not {result_type(each).name}"
            )
    x, tests = promoted(elements, test_elements)
    return _isin(dense(x.shape, dtypes.bool, common_device([x, tests])), x, tests, invert=invert)


@primitive(Rounding.EXACT)
def _isin(x: Array, tests: Array, *, invert: bool) -> Array:
    return np.isin(x, tests, invert=invert)


@op(method=True)
def unique_consecutive(
    input: Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Collapses each run of equal elements, or of equal slices along `dim`, to its first.

    `return_inverse` adds the run that each element belongs to, and `return_counts` the length of
    each run.
    """
    return _distinct(input, dim, return_inverse, return_counts, in_order=False)


@op(method=True)
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Returns the distinct elements, or the distinct slices along `dim`, always sorted.

    Every NaN counts as a different value. The other results are those of `unique_consecutive`.

    >>> refflow.tensor([3, 1, 3, 3]).unique(return_counts=True)
    (tensor([1, 3]), tensor([1, 3]))
    """
    return _distinct(input, dim, return_inverse, return_counts, in_order=True)


def _distinct(
    input: Tensor,
    dim: int | None,
    with_inverse: bool,
    with_counts: bool,
    in_order: bool,
) -> Any:
    require(input.dtype, REALS)
    if dim is not None and not input.ndim:
        raise IndexError("a 0-d tensor has no dim to compare slices along")
    slices = input.flatten() if dim is None else input.movedim(dim, 0)
    if len(slices) and not slices.numel():
        raise RuntimeError(f"slices of shape {tuple(slices.shape[1:])} have nothing to compare")
    is_flat = slices.shape[1:].numel() == 1
    rows = slices.reshape(len(slices)) if is_flat else slices.flatten(1)
    inverse: Tensor | None
    counts: Tensor | None
    if in_order and is_flat and _has_few_values(rows):
        values, inverse, counts = _by_counting(rows, with_inverse)
    else:
        values, inverse, counts = _by_runs(rows, in_order, with_inverse, with_counts)
    values = values.view(len(values), *slices.shape[1:])
    found = [values if dim is None else values.movedim(0, dim)]
    if inverse is not None:
        found.append(inverse.view(input.shape) if dim is None else inverse)
    if with_counts and counts is not None:
        found.append(counts)
    return tuple(found) if len(found) > 1 else found[0]


def _by_runs(
    rows: Tensor, in_order: bool, with_inverse: bool, with_counts: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the first of each run of equal elements or rows, the inverse and the counts."""
    order = inverse = counts = None
    if in_order:
        meta = contiguous_like(rows, (len(rows),), dtypes.int64)
        order = rows.argsort() if rows.ndim == 1 else _lexical_order(meta, rows)
        rows = rows.index_select(0, order)
    differs = rows[1:] != rows[:-1]
    differs = differs if rows.ndim == 1 else differs.any(1)
    first = differs.new_ones(min(len(rows), 1))
    starts = cat([first, differs]).nonzero().view(-1)
    if with_inverse:
        runs = cat([~first, differs]).cumsum(0)
        inverse = runs if order is None else order.scatter(0, order, runs)
    if with_counts:
        counts = cat([starts[1:], starts.new_full(first.shape, len(rows))]) - starts
    return rows.index_select(0, starts), inverse, counts


_WORTH_COUNTING = 1024  # Fewer elements are as quickly sorted.


def _has_few_values(x: Tensor) -> bool:
    """Whether a long vector holds only integers from 0 to less than its length, such as labels."""
    is_candidate = len(x) >= _WORTH_COUNTING and x.dtype.category in INTEGERS and not x.is_meta
    return is_candidate and int(x.amin()) >= 0 and int(x.amax()) < len(x)


def _by_counting(x: Tensor, with_inverse: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns what `_by_runs` does for a sorted `x`, without sorting it."""
    counts = x.bincount()
    present = counts.nonzero().view(-1)
    inverse = ((counts > 0).cumsum(0) - 1)[x.long()] if with_inverse else None
    return present.to(x.dtype), inverse, counts[present]


_KEYS_PER_SORT = 128


@primitive(Rounding.EXACT)
def _lexical_order(rows: Array) -> Array:
    order = np.arange(len(rows))
    # NumPy spends kilobytes on each key, so the keys go in batches. The sort is stable, which lets
    # the last columns go first.
    for start in reversed(range(0, rows.shape[1], _KEYS_PER_SORT)):
        order = order[np.lexsort(rows[order, start : start + _KEYS_PER_SORT].T[::-1])]
    return order
