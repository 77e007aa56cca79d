"""Maxima and minima over some dims. NaN propagates, and an empty dim raises an error."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Primitive, Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.ops.indexing.primitives import gather_along
from refflow.ops.reductions.sums import reduce, unsqueeze_reduced
from refflow.ops.rules.dims import reduced_dims, wrap_dim
from refflow.ops.rules.operands import REALS, require, require_ranked
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.views import insert_dim, view_dense


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def _extreme(
    reduction: Primitive,
    x: Tensor,
    dim: Ints | None,
    keepdim: bool,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    require(x.dtype, REALS)
    for each in () if x._desc.numel else reduced_dims(dim, x):
        if not x.shape[each]:
            error = RuntimeError if dim in (None, ()) and dtype is None else IndexError
            raise error(
                f"dim {each} of shape {tuple(x.shape)} is empty, so it has no maximum or minimum"
            )
    return reduce(reduction, x, dim, keepdim, dtype)


def shared_among_ties(grad: Tensor, x: Tensor, result: Tensor, dims: Shape) -> Tensor:
    peak = unsqueeze_reduced(result, x._desc, dims)
    wins = (x == peak) | (x.isnan() & peak.isnan())
    return (unsqueeze_reduced(grad, x._desc, dims) / wins.sum(dims, keepdim=True)).where(wins, 0)


@op(method=True, out=Out.EXACT)
def amax(input: Tensor, dim: Ints | None = (), keepdim: bool = False) -> Tensor:
    """Returns the largest value over `dim`. Tied elements share the gradient evenly.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.amax(dim=1)
    tensor([2, 4])
    """
    return _extreme(_amax, input, dim, keepdim)


@primitive(Rounding.EXACT, x=shared_among_ties)
def _amax(x: Array, *, dims: Shape) -> Array:
    return x.max(dims)


@op(method=True, out=Out.EXACT)
def amin(input: Tensor, dim: Ints | None = (), keepdim: bool = False) -> Tensor:
    """Returns the smallest value over `dim`. Tied elements share the gradient evenly."""
    return _extreme(_amin, input, dim, keepdim)


@primitive(Rounding.EXACT, x=shared_among_ties)
def _amin(x: Array, *, dims: Shape) -> Array:
    return x.min(dims)


@op(method=True, out=Out.EXACT)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Returns the index of the first maximum along `dim`, or in the flattened input.

    >>> refflow.tensor([1, 7, 7, 2]).argmax()
    tensor(1)
    """
    return _extreme(_argmax, require_ranked(input), dim, keepdim, dtypes.int64)


@primitive(Rounding.EXACT)
def _argmax(x: Array, *, dims: Shape) -> Array:
    """`dims` is either one dim or all of them."""
    return np.asarray(x.argmax(dims[0] if len(dims) == 1 else None))


@op(method=True, out=Out.EXACT)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Returns the index of the first minimum along `dim`, or in the flattened input.

    >>> refflow.tensor([4, 1, 1, 2]).argmin()
    tensor(1)
    """
    return _extreme(_argmin, require_ranked(input), dim, keepdim, dtypes.int64)


@primitive(Rounding.EXACT)
def _argmin(x: Array, *, dims: Shape) -> Array:
    return np.asarray(x.argmin(dims[0] if len(dims) == 1 else None))


@op(method=True, out=Out.EXACT)
def max(
    input: Tensor,
    dim: Tensor | int | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """Returns the maximum, in one of three ways.

    - `max(x)` is the largest of all elements.
    - `max(x, dim)` gives the largest values along `dim`, and their indices. The first of several
      tied elements gets the whole gradient.
    - `max(x, y)` is `maximum(x, y)`.

    >>> values, indices = refflow.tensor([[1, 5], [7, 2]]).max(dim=1)
    >>> values, indices
    (tensor([5, 7]), tensor([1, 0]))
    """
    if isinstance(second := dim if other is None else other, Tensor):
        return input.maximum(second)
    return amax(input) if second is None else _at_extreme(_argmax, input, second, keepdim)


@op(method=True, out=Out.EXACT)
def min(
    input: Tensor,
    dim: Tensor | int | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """Returns the minimum of all elements, along a dim, or of two tensors. See `max`.

    >>> refflow.tensor([3, 1, 2]).min()
    tensor(1)
    """
    if isinstance(second := dim if other is None else other, Tensor):
        return input.minimum(second)
    return amin(input) if second is None else _at_extreme(_argmin, input, second, keepdim)


def _at_extreme(find: Primitive, x: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    indices = _extreme(find, x, dim, keepdim, dtypes.int64)
    if not x.ndim:
        return ValuesAndIndices(x.gather(dim, indices), indices)
    dim = wrap_dim(dim, x)
    places = indices if keepdim else insert_dim(indices, dim)
    values = gather_along(contiguous_like(x, places._desc.shape), x, places, dim=dim)
    return ValuesAndIndices(values if keepdim else view_dense(values, indices._desc.shape), indices)


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


@op(method=True, out=Out.EXACT | Out.DISJOINT, one_node=True)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    """Returns both `amin` and `amax`."""
    return MinAndMax(input.amin(dim, keepdim), input.amax(dim, keepdim))
