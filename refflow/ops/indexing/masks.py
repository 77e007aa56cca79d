"""Ops that find, read or write the elements where a mask is true."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Category
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import as_tuple, at_least_1d, broadcast_shapes
from refflow.ops.rules.operands import require_mask, same_dtype
from refflow.ops.shape.views import view_dense


@op(method=True, out=Out.EXACT)
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Returns the indices of the nonzero elements, one row for each.

    With `as_tuple` it returns one vector for each dim instead. The size of the result depends on
    the values, so on a GPU this waits for them.

    >>> refflow.tensor([[0, 5], [7, 0]]).nonzero()
    tensor([[0, 1],
            [1, 0]])
    """
    return true_positions(input.bool()) if as_tuple else _positions_of(input.bool())


def true_positions(mask: Tensor) -> Sequence[Tensor]:
    """Returns a vector for each dim of a bool tensor, with the indices of its true elements."""
    positions = _positions_of(at_least_1d(mask))
    count, rank = positions._desc.shape
    return (view_dense(positions, (count,)),) if rank == 1 else positions.unbind(1)


def _positions_of(mask: Tensor) -> Tensor:
    if mask.is_meta:
        raise NotImplementedError("the size of the result depends on values, which meta lacks")
    shape = mask.sum().item(), mask.ndim
    return _nonzero(dense(shape, dtypes.int64, mask.device, (0, 1)), mask)


@primitive(Rounding.EXACT)
def _nonzero(x: Array) -> Array:
    return np.argwhere(x)


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Returns a vector of the elements where `mask` is true. The two are broadcast together.

    >>> refflow.tensor([1, 2, 3]).masked_select(refflow.tensor([True, False, True]))
    tensor([1, 3])
    """
    require_mask(mask)
    shape = broadcast_shapes(input.shape, mask.shape)
    return input.expand(shape)[mask.expand(shape)]


@op(method=True, inplace=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Replaces the elements where `mask` is true with those of `source`, in row-major order."""
    require_mask(mask)
    same_dtype(input=input, source=source)
    shape = broadcast_shapes(input.shape, mask.shape)
    chosen = mask.expand(shape).flatten()
    places = chosen.new_empty(0, dtype=dtypes.int64) if mask.is_meta else chosen.nonzero()[:, 0]
    if len(places) > source.numel():
        raise RuntimeError(
            f"mask selects {len(places)} elements, but source has {source.numel()} elements"
        )
    flat = input.expand(shape).flatten().index_put([places], source.flatten()[: len(places)])
    return flat.view(shape)


@op(method=True)
def argwhere(input: Tensor) -> Tensor:
    """Returns the indices of the nonzero elements. This is NumPy's name for `nonzero`."""
    positions: Tensor = input.nonzero()
    return positions


@op(method=True, out=Out.EXACT)
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """Returns the first `size` rows of `nonzero`, padded with `fill_value`."""
    result = input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    if not input.is_meta:
        found = input.nonzero()[:size]
        result[: len(found)] = found
    return result


@op()
def unravel_index(indices: Tensor, shape: Ints) -> tuple[Tensor, ...]:
    """Converts flat indices into a tensor of `shape` to one index for each dim."""
    sizes = as_tuple(shape)
    if indices.dtype.category is not Category.INTEGER:
        raise TypeError(f"indices must be integers, not {indices.dtype.name}")
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape {sizes} has a negative size")
    steps = indices.new_tensor(
        [math.prod(sizes[d + 1 :]) for d in range(len(sizes))], dtype=dtypes.int64
    )
    return (indices.unsqueeze(-1) // steps % steps.new_tensor(sizes)).unbind(-1)
