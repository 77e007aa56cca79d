"""The sparse forms of ops that transpose, select and join."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow.core.tensor import Tensor, dtypes
from refflow.ops.rules.dims import broadcasts_to, parse_varargs, replace_dim, wrap_dim
from refflow.ops.shape.joining import cat
from refflow.ops.sparse import entries as parts
from refflow.ops.sparse.nodes import recorded
from refflow.ops.sparse.tensor import (
    COO,
    CSC,
    CSR,
    SparseTensor,
    assemble,
    implements,
    require_layout,
)


def _replace_row(indices: Tensor, dim: int, *new: Tensor) -> Tensor:
    return cat([indices[:dim], *[row[None] for row in new], indices[dim + 1 :]])


@implements("permute")
def _permute(input: SparseTensor, *dims: Any) -> Tensor:
    given = parse_varargs(dims)
    order, pattern = [wrap_dim(dim, input) for dim in given], input._pattern
    count, unmoved = pattern.indexed_dim, list(range(input.ndim))
    if sorted(order) != unmoved:
        raise RuntimeError(f"{tuple(given)} is not an order of {input.ndim} dims")
    if sorted(order[:count]) != unmoved[:count]:
        raise NotImplementedError("a sparse dim cannot change places with a dense one")
    first = pattern.batch_dim + 1
    batches = list(range(first - 1)) if pattern.layout is COO else order[: first - 1]
    if sorted(batches) != unmoved[: first - 1]:
        raise NotImplementedError("a sparse dim cannot change places with a batch dim")
    dense_dims = [dim - count + first for dim in order[count:]]
    values = input._stored.permute(*batches, first - 1, *dense_dims)
    if pattern.layout is not COO:
        pattern = pattern.map(lambda index: index.permute(*batches, first - 1))
        if order[count - 1] != count - 1:
            pattern = pattern._replace(layout=CSC if pattern.layout is CSR else CSR)
    elif order[:count] != unmoved[:count]:
        indices = pattern.indices[0][order[:count]]
        pattern = pattern._replace(indices=(indices,), is_coalesced=len(values) < 2)
    result = assemble(pattern, values, [input.shape[dim] for dim in order])
    inverse = [order.index(dim) for dim in unmoved]
    return recorded(result, "permute", (input, lambda grad: grad.permute(inverse)))


@implements("transpose", "swapaxes")
def _transpose(input: SparseTensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(input.ndim))
    dim0, dim1 = wrap_dim(dim0, input), wrap_dim(dim1, input)
    if order:
        order[dim0], order[dim1] = dim1, dim0
    return _permute(input, order)


@implements("t")
def _t(input: SparseTensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"input must have at most 2 dims, not {input.ndim}")
    return _transpose(input, 0, -1)


implements("Tensor.T")(lambda self: _permute(self, list(range(self.ndim))[::-1]))
implements("Tensor.mT")(lambda self: _transpose(self, -2, -1))
implements("Tensor.mH", "Tensor.H", "adjoint")(lambda input: _transpose(input, -2, -1).conj())


@implements("unsqueeze")
def _unsqueeze(input: SparseTensor, dim: int) -> SparseTensor:
    dim = wrap_dim(dim, input, 1)
    indices, values = parts.additive_entries(require_layout(input, COO))
    if dim <= len(indices):
        indices = cat([indices[:dim], indices.new_zeros(1, len(values)), indices[dim:]])
    else:
        values = values.unsqueeze(dim - len(indices) + 1)
    return parts.from_entries(indices, values, (*input.shape[:dim], 1, *input.shape[dim:]))


@implements("index_select")
def _index_select(input: Tensor, dim: int, index: Tensor) -> SparseTensor:
    x, dim = require_layout(input), wrap_dim(dim, input)
    if index.ndim > 1 or index.dtype not in (dtypes.int32, dtypes.int64):
        raise IndexError("index must be a vector of int32 or int64")
    size, index = x.shape[dim], index.flatten().long()
    if ((index < -size) | (index >= size)).any():
        raise IndexError(f"an index is out of range for dim {dim} of shape {tuple(x.shape)}")
    index, shape = index.where(index >= 0, index + size), replace_dim(x.shape, dim, len(index))
    indices, values = parts.additive_entries(x)
    if dim >= len(indices):
        return parts.from_entries(
            indices, values.index_select(dim - len(indices) + 1, index), shape
        )
    keys, order = indices[dim].sort(stable=True)
    wanted, found = parts.matches(keys, index)
    chosen = order[found]
    return parts.from_entries(_replace_row(indices[:, chosen], dim, wanted), values[chosen], shape)


@implements("narrow_copy")
def _narrow_copy(input: SparseTensor, dim: int, start: int, length: int) -> SparseTensor:
    dim = wrap_dim(dim, input)
    if start < 0 or length < 0 or start + length > input.shape[dim]:
        raise RuntimeError(f"{length} elements from {start} do not fit size {input.shape[dim]}")
    indices, values = parts.additive_entries(input)
    if dim >= len(indices):
        values = values.narrow_copy(dim - len(indices) + 1, start, length)
    else:
        kept = (indices[dim] >= start) & (indices[dim] < start + length)
        indices, values = indices[:, kept], values[kept]
        indices[dim] -= start
    shape = replace_dim(input.shape, dim, length)
    return parts.from_entries(indices, values, shape, input._pattern.is_coalesced)


@implements("select")
def _select(input: SparseTensor, dim: int, index: int) -> Tensor:
    dim = wrap_dim(dim, input)
    if not input.ndim or not -input.shape[dim] <= index < input.shape[dim]:
        raise IndexError(f"index {index} is out of range for dim {dim} of {tuple(input.shape)}")
    part = _narrow_copy(input, dim, index % input.shape[dim], 1)
    indices, values = parts.additive_entries(part)
    count = len(indices)
    if dim >= count:
        values = values.squeeze(dim - count + 1)
    elif count == 1:
        return values.sum(0, dtype=values.dtype)
    else:
        indices = _replace_row(indices, dim)
    result = parts.from_entries(indices, values, replace_dim(input.shape, dim), part.is_coalesced())
    return result if count - 2 <= dim < count else parts.in_layout_of(result, input)


@implements("Tensor.__getitem__")
def _getitem(self: Tensor, key: Any) -> Tensor:
    keys = key if isinstance(key, tuple) else (key,)
    if not isinstance(self, SparseTensor) or len(keys) > self.ndim:
        raise IndexError(f"this key cannot index a tensor of shape {tuple(self.shape)}")
    if not all(
        [type(each) is int or (type(each) is slice and each == slice(None)) for each in keys]
    ):
        raise NotImplementedError("a sparse tensor takes only ints and `:`; see index_select()")
    result: Tensor = self
    for dim, each in reversed(list(enumerate(keys))):
        result = result.select(dim, each) if type(each) is int else result
    return result


@implements("unbind")
def _unbind(input: SparseTensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple([_select(input, dim, index) for index in range(input.size(dim))])


@implements("broadcast_to")
def _broadcast_to(input: SparseTensor, size: Sequence[int]) -> Tensor:
    if input.shape == tuple(size):
        return input
    if not broadcasts_to(input.shape, tuple(size)):
        raise RuntimeError(f"shape {tuple(input.shape)} does not broadcast to {tuple(size)}")
    x = parts.coalesced(input)
    while x.ndim < len(size):
        x = _unsqueeze(x, 0)
    for dim, n in enumerate(size):
        if x.shape[dim] != n:
            x = _index_select(x, dim, x._indices().new_zeros(n))
    return parts.in_layout_of(x, input)


@implements("cat")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if any([x.layout is not COO for x in tensors]):
        raise NotImplementedError("if one of the tensors is sparse, all must be sparse_coo")
    first = tensors[0]
    dim, count = wrap_dim(dim, first), first.sparse_dim()
    for x in tensors:
        is_alike = x.sparse_dim() == count and x.ndim == first.ndim
        if not is_alike or replace_dim(x.shape, dim) != replace_dim(first.shape, dim):
            raise RuntimeError(
                f"shapes {tuple(first.shape)} and {tuple(x.shape)}, with {count} and "
                f"{x.sparse_dim()} sparse dims, cannot be joined along dim {dim}"
            )
    shape = replace_dim(first.shape, dim, sum([x.shape[dim] for x in tensors]))
    all_indices, all_values, start = [], [], 0
    for x in tensors:
        indices, values = parts.additive_entries(require_layout(x))
        if dim < count:
            indices = _replace_row(indices, dim, indices[dim] + start)
        else:
            places = parts.positions(x.shape[dim], indices) + start
            padded = values.new_zeros(len(values), *shape[count:])
            values = padded.index_copy(dim - count + 1, places, values)
        all_indices.append(indices)
        all_values.append(values)
        start += x.shape[dim]
    return parts.from_entries(cat(all_indices, 1), cat(all_values), shape)


@implements("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


implements("vstack")(lambda tensors: _cat([x if x.ndim > 1 else x.unsqueeze(0) for x in tensors]))
implements("hstack")(lambda tensors: _cat(tensors, 1 if tensors[0].ndim > 1 else 0))
