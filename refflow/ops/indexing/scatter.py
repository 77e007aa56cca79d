"""Ops that write the elements at given indices."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, copy, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.storage import Array
from refflow.ops.creation.factories import full_like
from refflow.ops.indexing import primitives
from refflow.ops.indexing.primitives import (
    apply_scatter,
    as_row,
    index_accumulate,
    index_along,
    indexed_shape,
    require_int64,
    scatter_product,
)
from refflow.ops.rules.batching import ALONG_DIMS
from refflow.ops.rules.dims import at_least_1d, replace_dim, wrap_dim
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    REALS,
    checked_constant,
    dtype_extremes,
    require,
    same_dtype,
)
from refflow.ops.rules.result_meta import contiguous_like, dense_like, destination
from refflow.ops.shape.views import piecewise_linear


@op(method=True, inplace=True, out=Out.EXACT)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Writes each element of `src` to the position along `dim` that `index` gives.

    For `dim=1`, `result[i, index[i, j]] = src[i, j]`. The last write to a position wins. With
    `reduce` set to "add" or "multiply", all writes are combined with the old value instead.

    >>> refflow.zeros(4).scatter(0, refflow.tensor([3, 0]), refflow.tensor([1.0, 2.0]))
    tensor([2., 0., 0., 1.])
    """
    writers = {None: _scatter, "add": _scatter_add, "multiply": scatter_product}
    if reduce not in writers:
        raise RuntimeError(f"reduce must be 'add' or 'multiply', not {reduce!r}")
    if (src := value if src is None else src) is None:
        raise TypeError("the argument src is missing")
    if not isinstance(src, Tensor):
        src = input.new_full((), src).expand(index.shape)
    return apply_scatter(writers[reduce], input, dim, index, src, out)


@op(method=True, inplace=True, out=Out.EXACT)
def scatter_add(
    input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Adds each element of `src` at the position along `dim` that `index` gives.

    For `dim=1`, `result[i, index[i, j]] += src[i, j]`. This is the transpose of `gather`.

    >>> refflow.zeros(2).scatter_add(0, refflow.tensor([1, 1, 0]), refflow.tensor([1.0, 2.0, 5.0]))
    tensor([5., 3.])
    """
    return apply_scatter(_scatter_add, input, dim, index, src, out)


@primitive(
    Rounding.EXACT,
    linear_in=[("x", "src")],
    writes_part=True,
    x=lambda grad, index, dim: at_least_1d(grad).scatter(dim, index, 0),
    src=lambda grad, index, dim: grad.gather(dim, index),
)
def _scatter(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    x[index_along(index, dim, x.shape[dim])] = src
    return x


@primitive(
    Rounding.SUM,
    linear_in=[("x", "src")],
    writes_part=True,
    x=lambda grad: at_least_1d(grad),
    src=lambda grad, index, dim: grad.gather(dim, index),
)
def _scatter_add(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    np.add.at(x, index_along(index, dim, x.shape[dim]), src)
    return x


@op(method=True, inplace=True, out=Out.EXACT)
def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Adds `alpha` times slice `i` of `source` to slice `index[i]` along `dim`.

    This is the transpose of `index_select`.
    """
    same_dtype(input=input, source=source)
    dim, x, indices = wrap_dim(dim, input), at_least_1d(input), [as_row(index)]
    values = at_least_1d(
        source if alpha == 1 else source * checked_constant(alpha, x.dtype, "alpha")
    )
    if values.shape != (wanted := indexed_shape(x._desc.shape, indices, dim)):
        raise RuntimeError(f"source must have shape {wanted}, not {tuple(source.shape)}")
    added = index_accumulate(
        destination(contiguous_like(x, x.shape), out, any_strides=True),
        x,
        indices,
        values,
        first=dim,
        wraps=False,
    )
    return added if input.ndim else added.view(())


@op(method=True, inplace=True)
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Writes `source` at flat indices, or adds it there with `accumulate`."""
    if index.numel() != source.numel():
        raise IndexError(f"index has {index.numel()} elements, but source has {source.numel()}")
    flat = input.flatten().index_put([require_int64(index).flatten()], source.flatten(), accumulate)
    return copy(dense_like(input), flat.view(input.shape))


@op(method=True, inplace=True, out=Out.EXACT)
def index_copy(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Writes slice `i` of `source` over slice `index[i]`."""
    same_dtype(input=input, source=source)
    dim, x, places = (
        wrap_dim(dim, input),
        at_least_1d(input),
        [primitives.as_row(require_int64(index))],
    )
    wanted, values = primitives.indexed_shape(x.shape, places, dim), at_least_1d(source)
    if values.shape != wanted:
        only_count = replace_dim(values.shape, dim) == replace_dim(wanted, dim)
        error = IndexError if only_count or values.ndim != x.ndim else RuntimeError
        raise error(f"source must have shape {wanted}, not {tuple(source.shape)}")
    if not x._desc.numel and values._desc.numel:  # No kernel will run to check the bounds.
        raise RuntimeError(f"index is out of bounds for dimension {dim} with size 0")
    copied = primitives.index_write(
        destination(contiguous_like(x, x.shape), out, any_strides=True),
        x,
        places,
        values,
        first=dim,
        wraps=False,
    )
    return copied if input.ndim else copied.view(())


@op(method=True, inplace=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    """Sets the slices that `index` lists to `value`."""
    if index.dtype is not dtypes.int64:
        raise IndexError(f"index must be int64, not {index.dtype.name}")
    if index.ndim > 1:
        raise RuntimeError(f"index must be a vector, not of shape {tuple(index.shape)}")
    dim, x = wrap_dim(dim, input), at_least_1d(input)
    listed = x.new_zeros(x.shape[dim], dtype=dtypes.bool)
    # A mask makes a slice that is listed twice count only once in the gradient.
    listed[at_least_1d(index)] = True
    return input.clone().masked_fill_(
        listed.view([-1 if d == dim else 1 for d in range(input.ndim)]), value
    )


@op(method=True, inplace=True, out=Out.EXACT, in_float32=True)
def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """Scatters `src`, and combines the values that reach the same position.

    `reduce` is "sum", "prod", "mean", "amax" or "amin". Without `include_self`, the old value is
    kept only where nothing is written. A mean of integers is rounded down.
    """
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise RuntimeError(f"reduce must be sum, prod, mean, amax or amin, not {reduce!r}")
    if reduce in ("amax", "amin"):
        require(input.dtype, REALS)
    lowest, highest = dtype_extremes(input.dtype) if not input.is_complex() else (0, 0)
    identity = {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0)
    start = input if include_self else input.scatter(dim, index, identity)
    if reduce in ("amax", "amin"):
        return primitives.apply_scatter(
            _scatter_max if reduce == "amax" else _scatter_min, start, dim, index, src
        )
    if reduce == "prod":
        return primitives.apply_scatter(
            primitives.scatter_product, piecewise_linear(start), dim, index, src
        )
    total = start.scatter_add(dim, index, src)
    if reduce == "sum":
        return total
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    counts = full_like(input, int(include_self), dtype=dtypes.int64)
    counts = counts.scatter(dim, index, 1, reduce="add").clamp(min=1)
    return (total / counts if input.dtype.is_inexact else total // counts).to(input.dtype)


def _shared_among_winners(
    grad: Tensor, x: Tensor, index: Tensor, src: Tensor, result: Tensor, dim: int
) -> tuple[Tensor, None, Tensor]:
    x_wins, src_wins = x == result, src == result.gather(dim, index)
    winners = x_wins.long().scatter_add(dim, index, src_wins.long())
    share = (grad / winners).where(winners > 0, math.nan)
    # A NaN result equals none of its candidates, and gives each a NaN gradient.
    is_lost = result.isnan()
    of_src = share.gather(dim, index).where(src_wins | is_lost.gather(dim, index), 0)
    return share.where(x_wins | is_lost, 0), None, of_src


@primitive(Rounding.EXACT, writes_part=True, gradients=_shared_among_winners)
def _scatter_max(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    np.maximum.at(x, primitives.index_along(index, dim, x.shape[dim]), src)
    return x


@primitive(Rounding.EXACT, writes_part=True, gradients=_shared_among_winners)
def _scatter_min(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    np.minimum.at(x, primitives.index_along(index, dim, x.shape[dim]), src)
    return x


@op(method=True, inplace=True, out=True)
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """Combines slice `i` of `source` with slice `index[i]`, as `scatter_reduce` would."""
    if reduce == "sum":
        raise RuntimeError("reduce must be prod, mean, amax or amin; index_add sums")
    require(input.dtype, REALS)
    dim, x, row = wrap_dim(dim, input), at_least_1d(input), primitives.as_row(index)
    wanted = primitives.indexed_shape(x.shape, [row], dim)
    if at_least_1d(source).shape != wanted:
        raise RuntimeError(f"source must have shape {wanted}, not {tuple(source.shape)}")
    places = row.view(replace_dim([1] * x.ndim, dim, len(row))).expand(wanted)
    return scatter_reduce(input, dim, places, source, reduce, include_self=include_self)


ALONG_DIMS.update([_scatter, _scatter_add, _scatter_max, _scatter_min])
