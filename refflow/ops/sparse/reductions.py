"""Sums, norms and softmax of sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.rules.dims import parse_varargs, reduced_dims, wrap_dim
from refflow.ops.shape.joining import cat
from refflow.ops.sparse import entries as parts
from refflow.ops.sparse.nodes import recorded
from refflow.ops.sparse.tensor import COO, SparseTensor, implements, require_layout


def _sum_entries(x: SparseTensor, dims: Sequence[int], keepdim: bool, dtype: Any) -> Tensor:
    """Adds up over `dims`. The result is dense if no sparse dim is left."""
    dtype = dtype or (x.dtype if x.dtype.is_inexact else dtypes.int64)
    indices, values = parts.entries(x)
    count, values = len(indices), values.to(dtype).to(dtypes.accumulator(dtype))
    if dense_dims := [dim - count + 1 for dim in dims if dim >= count]:
        values = values.sum(dense_dims, keepdim, dtype=values.dtype)
    kept = [dim for dim in range(x.ndim) if keepdim or dim not in dims]
    shape = [1 if dim in dims else x.shape[dim] for dim in kept]
    rows = [indices[dim : dim + 1] * (dim not in dims) for dim in kept if dim < count]
    if not rows or (x.layout is COO and set(range(count)) <= set(dims)):
        return values.sum(0, dtype=values.dtype).to(dtype).reshape(shape)
    return parts.coalesced(parts.from_entries(cat(rows), values, shape)).to(dtype)


@op("sparse.")
def sum(input: Tensor, dim: Ints | None = None, dtype: dtypes.dtype | None = None) -> Tensor:
    """Adds up the entries over `dim`. The result is dense if that covers all sparse dims.

    The gradient is sparse, with the indices of `input`.
    """
    return _sum_entries(require_layout(input), reduced_dims(dim, input), False, dtype)


@implements("sum")
def _sum(input: SparseTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dims, shape = reduced_dims(dim, input), input.shape
    if len(dims) == input.ndim and not keepdim:
        total = _sum_entries(input._alias(), dims, False, dtype)
        return recorded(total, "sum", (input, lambda grad: grad.expand(shape)))
    result = _sum_entries(input, dims, keepdim, dtype)
    if keepdim and isinstance(result, SparseTensor):
        return parts.in_layout_of(result, input)
    return result


@implements("Tensor.sum_to_size")
def _sum_to_size(self: SparseTensor, *size: Any) -> Tensor:
    shape = parse_varargs(size)
    x, extra = parts.coalesced(self), self.ndim - len(shape)
    if extra < 0 or any([n not in (1, x.shape[extra + dim]) for dim, n in enumerate(shape)]):
        raise RuntimeError(f"shape {shape} does not broadcast to {tuple(self.shape)}")
    summed = _sum_entries(x, list(range(extra)), False, x.dtype) if extra else x
    dims = [dim for dim, n in enumerate(shape) if n != summed.shape[dim]]
    return summed.sum(dims, True, dtype=x.dtype) if dims else summed


@implements("any")
def _any(input: SparseTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if dim is not None or keepdim:
        raise NotImplementedError("a sparse tensor can only be reduced as a whole")
    return parts.entries(input)[1].any()


@implements("norm")
def _norm(
    input: SparseTensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, **options: Any
) -> Tensor:
    if dim is not None or keepdim or p == "nuc" or (p not in ("fro", None) and p < 0):
        raise NotImplementedError("only a p-norm of a whole sparse tensor is implemented")
    values = parts.entries(input)[1].flatten()
    return cat([values, values.new_zeros(1)]).norm(p, **options)


def _softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None, is_log: bool) -> Tensor:
    x = require_layout(input.to(dtype), COO)
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f"input must be floating point, not {x.dtype.name}")
    dim, merged = wrap_dim(dim, x), parts.coalesced(x)
    indices, values = parts.entries(merged)
    if dim >= len(indices):
        along = dim - len(indices) + 1
        values = values.log_softmax(along) if is_log else values.softmax(along)
        return parts.with_values(merged._pattern, values, x.shape)
    others = indices.clone()
    others[dim] = 0
    lines, line = parts.ravel(others, x.shape).unique(return_inverse=True)
    values = values.to(dtypes.accumulator(x.dtype))
    totals = values.new_zeros(len(lines), *values.shape[1:])
    places = line.view(-1, *[1] * (values.ndim - 1)).expand(values.shape)
    shifted = values - (totals - inf).scatter_reduce(0, places, values.detach(), "amax")[line]
    powers = shifted.exp()
    totals = totals.index_add(0, line, powers)[line]
    values = shifted - totals.log() if is_log else powers / totals
    return parts.with_values(merged._pattern, values.to(x.dtype), x.shape)


@op("sparse.")
def softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """Computes the softmax of a COO tensor's entries. Absent elements count as minus infinity."""
    return _softmax(input, dim, dtype, is_log=False)


@op("sparse.")
def log_softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """Computes the logarithm of `sparse.softmax` at each entry."""
    return _softmax(input, dim, dtype, is_log=True)
