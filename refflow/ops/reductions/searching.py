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
    rows = slices.reshape(len(slices), slices.shape[1:].numel())
    is_flat = rows.shape[1] == 1
    order = None
    if in_order:
        order = (
            rows[:, 0].argsort()
            if is_flat
            else _lexical_order(contiguous_like(rows, (len(rows),), dtypes.int64), rows)
        )
        rows = rows.index_select(0, order)
    differs = rows[1:] != rows[:-1]
    is_first = cat(
        [
            rows.new_ones(min(len(rows), 1), dtype=dtypes.bool),
            differs[:, 0] if is_flat else differs.any(1),
        ]
    )
    starts = is_first.nonzero()[:, 0]
    values = rows.index_select(0, starts).view(len(starts), *slices.shape[1:])
    found = [values if dim is None else values.movedim(0, dim)]
    if with_inverse:
        runs = is_first.cumsum(0) - 1
        inverse = runs if order is None else order.scatter(0, order, runs)
        found.append(inverse.view(input.shape) if dim is None else inverse)
    if with_counts:
        found.append(cat([starts[1:], starts.new_full(starts[:1].shape, len(rows))]) - starts)
    return tuple(found) if len(found) > 1 else found[0]


_KEYS_PER_SORT = 128


@primitive(Rounding.EXACT)
def _lexical_order(rows: Array) -> Array:
    order = np.arange(len(rows))
    # NumPy spends kilobytes on each key, so the keys go in batches. The sort is stable, which lets
    # the last columns go first.
    for start in reversed(range(0, rows.shape[1], _KEYS_PER_SORT)):
        order = order[np.lexsort(rows[order, start : start + _KEYS_PER_SORT].T[::-1])]
    return order
