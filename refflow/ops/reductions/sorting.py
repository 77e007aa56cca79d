"""Sorting along a dim. Every sort is stable, and NaN counts as larger than any number."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.indexing.primitives import gather_along
from refflow.ops.reductions.extrema import ValuesAndIndices
from refflow.ops.rules.dims import at_least_1d, replace_dim, size_along, wrap_dim
from refflow.ops.rules.operands import require_ranked
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like, dense_like


@op(method=True, out=True)
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> Tensor:
    """Returns the indices that sort `input` along `dim`. Equal elements keep their order.

    >>> refflow.tensor([30, 10, 20]).argsort(descending=True)
    tensor([0, 2, 1])
    """
    if input.is_complex():
        raise RuntimeError(f"{input.dtype.name} has no order")
    dim = wrap_dim(dim, input)
    return _argsort(
        dense_like(input, dtypes.int64), at_least_1d(input), dim=dim, descending=descending
    )


@primitive(Rounding.EXACT)
def _argsort(x: Array, *, dim: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, dim, stable=True)
    # Reversing an ascending order would reverse the ties too, so they are reversed beforehand.
    return x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, stable=True), dim)


@op(method=True, out=Out.EXACT)
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> ValuesAndIndices:
    """Sorts along `dim`, and returns the values and their original indices.

    >>> values, indices = refflow.tensor([30, 10, 20]).sort()
    >>> values, indices
    (tensor([10, 20, 30]), tensor([1, 2, 0]))
    """
    indices = argsort(input, dim, descending)
    x, dim = at_least_1d(input), wrap_dim(dim, input)
    return ValuesAndIndices(
        gather_along(dense_like(input), x, at_least_1d(indices), dim=dim), indices
    )


@op(method=True, out=Out.EXACT)
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """Returns the `k` largest or smallest values along `dim`, and their indices.

    The values are always sorted.

    >>> values, indices = refflow.tensor([30, 10, 40, 20]).topk(2)
    >>> values, indices
    (tensor([40, 30]), tensor([2, 0]))
    """
    dim = wrap_dim(dim, input)
    size = size_along(input, dim)
    if not 0 <= k <= size:
        raise RuntimeError(f"k {k} is out of range for dim {dim} of size {size}")
    require_ranked(input)
    if not input.ndim:
        return sort(input)
    indices = _topk_indices(input, k=k, dim=dim, descending=largest)
    return ValuesAndIndices(
        gather_along(contiguous_like(input, indices.shape), input, indices, dim=dim), indices
    )


@decomposition(
    lambda x, k, dim, descending: contiguous_like(x, replace_dim(x.shape, dim, k), dtypes.int64),
    x=lambda: None,
)
def _topk_indices(x: Tensor, *, k: int, dim: int, descending: bool) -> Tensor:
    """Returns the first `k` indices of `argsort`.

    A kernel can find them without sorting the rest.
    """
    return argsort(x, dim, descending).narrow(dim, 0, k).clone(memory_format=CONTIGUOUS)
