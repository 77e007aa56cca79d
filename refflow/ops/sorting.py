"""Sorting along a dim. Every sort is stable, and NaN counts as larger than any number."""

from __future__ import annotations

import numpy as np

from refflow.core import dtypes
from refflow.core.op import Out, op
from refflow.core.primitive import Kind, fused, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.extrema import ValuesAndIndices
from refflow.ops.gathering import take_along
from refflow.ops.rules.dims import at_least_1d, replaced, size_along, wrap_dim
from refflow.ops.rules.layouts import CONTIGUOUS, fresh, like
from refflow.ops.rules.operands import require_ranked


@op(method=True, out=True)
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> Tensor:
    """The indices that put each row in order. Equal elements keep theirs."""
    if input.is_complex():
        raise RuntimeError(f"{input.dtype.name} has no order")
    dim = wrap_dim(dim, input)
    return _argsort(like(input, dtypes.int64), at_least_1d(input), dim=dim, descending=descending)


@primitive(Kind.MOVES)
def _argsort(x: Array, *, dim: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, dim, stable=True)
    # Reversing an ascending order would reverse the ties too, so they are reversed beforehand.
    return x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, stable=True), dim)


@op(method=True, out=Out.EXACT)
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> ValuesAndIndices:
    """Each row in order, and the index that each value came from."""
    indices = argsort(input, dim, descending)
    x, dim = at_least_1d(input), wrap_dim(dim, input)
    return ValuesAndIndices(take_along(like(input), x, at_least_1d(indices), dim=dim), indices)


@op(method=True, out=Out.EXACT)
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The `k` largest or smallest of each row, always in order, with their indices."""
    dim = wrap_dim(dim, input)
    size = size_along(input, dim)
    if not 0 <= k <= size:
        raise RuntimeError(f"k {k} is out of range for dim {dim} of size {size}")
    require_ranked(input)
    if not input.ndim:
        return sort(input)
    indices = _leading(input, k=k, dim=dim, descending=largest)
    return ValuesAndIndices(
        take_along(fresh(input, indices.shape), input, indices, dim=dim), indices
    )


@fused(
    lambda x, k, dim, descending: fresh(x, replaced(x.shape, dim, k), dtypes.int64), x=lambda: None
)
def _leading(x: Tensor, *, k: int, dim: int, descending: bool) -> Tensor:
    """The first `k` indices of `argsort`, which a kernel can find without sorting the rest."""
    return argsort(x, dim, descending).narrow(dim, 0, k).clone(memory_format=CONTIGUOUS)
