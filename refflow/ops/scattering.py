"""More ways to read and write by index, in terms of those in `gathering.py`."""

from __future__ import annotations

import math

import numpy as np

from refflow.core import dtypes
from refflow.core.arguments import Ints
from refflow.core.dtypes import Category, Number
from refflow.core.op import Out, op
from refflow.core.primitive import Kind, copy, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops import gathering
from refflow.ops.creation import full_like
from refflow.ops.rules.dims import as_tuple, at_least_1d, broadcast_shapes, replaced, wrap_dim
from refflow.ops.rules.layouts import destination, fresh, like
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    REALS,
    ends,
    require,
    require_mask,
    same_dtype,
)
from refflow.ops.views import piecewise_linear


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def take(input: Tensor, index: Tensor) -> Tensor:
    """Elements of the flattened input, in the shape of `index`."""
    return input.flatten()[_int64(index).flatten()].view(index.shape)


@op(method=True, inplace=True)
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Writes `source` where `take` would read, or adds it there."""
    if index.numel() != source.numel():
        raise IndexError(f"index has {index.numel()} elements, but source has {source.numel()}")
    flat = input.flatten().index_put([_int64(index).flatten()], source.flatten(), accumulate)
    return copy(like(input), flat.view(input.shape))


def _int64(index: Tensor) -> Tensor:
    if index.dtype is not dtypes.int64:
        raise RuntimeError(f"index must be int64, not {index.dtype.name}")
    return index


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, where the other dims broadcast and indices may be negative. No dim: flattened."""
    if dim is None:
        return input.flatten().gather(0, _int64(indices).flatten())
    if input.ndim != indices.ndim:
        raise RuntimeError(f"input has {input.ndim} dims, but indices has {indices.ndim}")
    dim = wrap_dim(dim, input)
    if not input.ndim:
        return input.gather(0, _int64(indices))
    others = broadcast_shapes(replaced(input.shape, dim, 1), replaced(indices.shape, dim, 1))
    x, places = (each.expand(replaced(others, dim, each.shape[dim])) for each in (input, indices))
    return x.gather(dim, _int64(places).where(places >= 0, places + x.shape[dim]))


@op()
def gather_nd(input: Tensor, index: Tensor) -> Tensor:
    """OneFlow's: each row of `index` picks a slice, by a position in the first dims of `input`."""
    if not index.ndim or not 0 < index.shape[-1] <= input.ndim:
        raise RuntimeError(
            f"the last size of index {tuple(index.shape)} must be from 1 to the {input.ndim} dims "
            "of input"
        )
    require(index.dtype, INTEGERS, "index")
    places = list(index.long().unbind(-1))
    result = fresh(input, gathering.taken_shape(input.shape, places, 0))
    return gathering.take(result, input, places, first=0, wraps=False)


@op(method=True, inplace=True, out=Out.EXACT)
def index_copy(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Writes slice `i` of `source` over slice `index[i]`."""
    same_dtype(input=input, source=source)
    dim, x, places = wrap_dim(dim, input), at_least_1d(input), [gathering.as_row(_int64(index))]
    wanted, values = gathering.taken_shape(x.shape, places, dim), at_least_1d(source)
    if values.shape != wanted:
        only_count = replaced(values.shape, dim) == replaced(wanted, dim)
        error = IndexError if only_count or values.ndim != x.ndim else RuntimeError
        raise error(f"source must have shape {wanted}, not {tuple(source.shape)}")
    copied = gathering.put(
        destination(fresh(x, x.shape), out, any_strides=True),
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
    listed[at_least_1d(index)] = True  # so that a slice listed twice counts once in the gradient
    return input.clone().masked_fill_(
        listed.view([-1 if d == dim else 1 for d in range(input.ndim)]), value
    )


@op(method=True, inplace=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Where `mask` holds, takes the next element of `source`, in row-major order."""
    require_mask(mask)
    same_dtype(input=input, source=source)
    shape = broadcast_shapes(input.shape, mask.shape)
    chosen = mask.expand(shape).flatten()
    places = chosen.new_empty(0, dtype=dtypes.int64) if mask.is_meta else chosen.nonzero()[:, 0]
    if len(places) > source.numel():
        raise RuntimeError(
            f"mask holds {len(places)} times, but source has {source.numel()} elements"
        )
    flat = input.expand(shape).flatten().index_put([places], source.flatten()[: len(places)])
    return flat.view(shape)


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
    """`scatter`, combining what lands in one place by "sum", "prod", "mean", "amax" or "amin".

    Without `include_self`, the old value counts only where nothing lands. A mean of integers is
    rounded down.
    """
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise RuntimeError(f"reduce must be sum, prod, mean, amax or amin, not {reduce!r}")
    if reduce in ("amax", "amin"):
        require(input.dtype, REALS)
    lowest, highest = ends(input.dtype) if not input.is_complex() else (0, 0)
    neutral = {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0)
    start = input if include_self else input.scatter(dim, index, neutral)
    if reduce in ("amax", "amin"):
        return gathering.scattered(
            _scatter_max if reduce == "amax" else _scatter_min, start, dim, index, src
        )
    if reduce == "prod":
        return gathering.scattered(
            gathering.scatter_product, piecewise_linear(start), dim, index, src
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
    is_lost = result.isnan()  # it equals none of its candidates, and gives each a NaN
    of_src = share.gather(dim, index).where(src_wins | is_lost.gather(dim, index), 0)
    return share.where(x_wins | is_lost, 0), None, of_src


@primitive(Kind.MOVES, edits=True, gradients=_shared_among_winners)
def _scatter_max(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    np.maximum.at(x, gathering.places_along(index, dim, x.shape[dim]), src)
    return x


@primitive(Kind.MOVES, edits=True, gradients=_shared_among_winners)
def _scatter_min(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    np.minimum.at(x, gathering.places_along(index, dim, x.shape[dim]), src)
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
    """`scatter_reduce` of whole slices: slice `i` of `source` lands in slice `index[i]`."""
    if reduce == "sum":
        raise RuntimeError("reduce must be prod, mean, amax or amin; index_add sums")
    require(input.dtype, REALS)
    dim, x, row = wrap_dim(dim, input), at_least_1d(input), gathering.as_row(index)
    wanted = gathering.taken_shape(x.shape, [row], dim)
    if at_least_1d(source).shape != wanted:
        raise RuntimeError(f"source must have shape {wanted}, not {tuple(source.shape)}")
    places = row.view(replaced([1] * x.ndim, dim, len(row))).expand(wanted)
    return scatter_reduce(input, dim, places, source, reduce, include_self=include_self)


@op(method=True)
def argwhere(input: Tensor) -> Tensor:
    """`nonzero`, under NumPy's name."""
    positions: Tensor = input.nonzero()
    return positions


@op(method=True, out=Out.EXACT)
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, filled up with `fill_value`."""
    result = input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    if not input.is_meta:
        found = input.nonzero()[:size]
        result[: len(found)] = found
    return result


@op()
def unravel_index(indices: Tensor, shape: Ints) -> tuple[Tensor, ...]:
    """Turns positions in a flattened tensor of `shape` into an index for each dim."""
    sizes = as_tuple(shape)
    if indices.dtype.category is not Category.INTEGER:
        raise TypeError(f"indices must be integers, not {indices.dtype.name}")
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape {sizes} has a negative size")
    steps = indices.new_tensor(
        [math.prod(sizes[d + 1 :]) for d in range(len(sizes))], dtype=dtypes.int64
    )
    return (indices.unsqueeze(-1) // steps % steps.new_tensor(sizes)).unbind(-1)
