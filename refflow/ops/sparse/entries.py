"""Moves between a sparse tensor and its entries, which are dense coordinates and values.

An op takes its operands apart with `entries`, computes with dense ops, and builds its result with
`from_entries`. Both ends record gradients, so such an op needs no gradient rule of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import layout
from refflow.ops.creation.ranges import arange
from refflow.ops.reductions.searching import searchsorted
from refflow.ops.shape.joining import cat, stack
from refflow.ops.sparse.nodes import recorded, unchanged
from refflow.ops.sparse.tensor import COO, CSC, CSR, Pattern, SparseTensor, assemble


def positions(count: int, like: Tensor) -> Tensor:
    return arange(count, device=like.device)


def ravel(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the row-major position of each column of `indices` in the first dims of `shape`."""
    keys = indices[0] if len(indices) else indices.new_zeros(indices.shape[1])
    for dim in range(1, len(indices)):
        keys = keys * shape[dim] + indices[dim]
    return keys


def unravel(keys: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `ravel`."""
    rows = [keys // max(prod(shape[dim + 1 :]), 1) % max(n, 1) for dim, n in enumerate(shape)]
    return stack(rows) if rows else keys.new_zeros(0, len(keys))


def decompress(pointers: Tensor) -> Tensor:
    """Returns the row of each entry, given the position at which each row starts."""
    return positions(len(pointers) - 1, pointers).repeat_interleave(pointers.diff().long())


def coordinates(pattern: Pattern) -> Tensor:
    """Returns the COO indices of the stored entries, in the order in which they are stored."""
    if pattern.layout is COO:
        return pattern.indices[0]
    pointers, plain = pattern.indices
    lines = pointers.shape[-1] - 1
    line = positions(prod(pointers.shape[:-1]) * lines, plain)
    line = line.repeat_interleave(pointers.diff().flatten().long())
    indices = cat([unravel(line, (*pointers.shape[:-1], lines)), plain.flatten().long()[None]])
    return indices if pattern.layout is CSR else swap_last_two(indices)


def swap_last_two(indices: Tensor) -> Tensor:
    return cat([indices[:-2], indices[-1:], indices[-2:-1]])


def values_of(x: SparseTensor) -> Tensor:
    """Returns the stored values, with history. No index of `x` may be repeated."""
    pattern, shape = x._pattern, x.shape
    return recorded(x._values(), "values", (x, lambda grad: with_values(pattern, grad, shape)))


def with_values(pattern: Pattern, values: Tensor, shape: Sequence[int]) -> SparseTensor:
    """Returns a sparse tensor with these values, and records it as a function of them."""
    stored_shape = values.shape

    def gradient(grad: Tensor) -> Tensor:
        if isinstance(grad, SparseTensor) and grad._pattern is pattern and is_distinct(pattern):
            return values_of(grad)
        return read_at(grad, coordinates(pattern)).reshape(stored_shape)

    return recorded(assemble(pattern, values, shape), "sparse_tensor", (values, gradient))


def is_distinct(pattern: Pattern) -> bool:
    return pattern.is_coalesced or pattern.layout is not COO


def from_entries(
    indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool = False
) -> SparseTensor:
    return with_values(Pattern(COO, (indices,), is_coalesced or len(values) < 2), values, shape)


def stored_entries(x: SparseTensor) -> tuple[Tensor, Tensor]:
    """Returns the coordinates and values as they are stored: in any order, and without history."""
    return coordinates(x._pattern), x._stored.flatten(0, x._pattern.batch_dim)


def coalesced(x: SparseTensor) -> SparseTensor:
    """Returns `x` in the COO layout with sorted and distinct indices. Repeated entries add up."""
    if x.layout is COO and x._pattern.is_coalesced:
        return x
    indices, values = stored_entries(x)
    keys = ravel(indices, x.shape)
    if len(keys) < 2 or (keys[1:] > keys[:-1]).all():
        values = values.clone()
    else:
        keys, order = keys.sort(stable=True)
        is_first = cat([keys.new_ones(1, dtype=dtypes.bool), keys[1:] != keys[:-1]])
        indices, values = indices.index_select(1, order[is_first]), values.index_select(0, order)
        if indices.shape[1] < len(keys):
            sums = values.new_zeros(indices.shape[1], *values.shape[1:])
            values = sums.index_add_(0, is_first.cumsum(0) - 1, values)
    return recorded(from_entries(indices, values, x.shape, True), "coalesce", (x, unchanged))


def entries(x: SparseTensor) -> tuple[Tensor, Tensor]:
    """Returns the sorted and distinct coordinates of `x`, and its values there, with history."""
    merged = coalesced(x)
    return merged._indices(), values_of(merged)


def additive_entries(x: SparseTensor) -> tuple[Tensor, Tensor]:
    """Like `entries`, for linear ops. Indices may repeat, unless `x` needs a gradient."""
    return entries(x) if x.requires_grad else stored_entries(x)


def with_sparse_dim(x: SparseTensor, count: int) -> SparseTensor:
    """Returns `x` as a coalesced COO tensor with `count` sparse dims."""
    before = x._pattern.indexed_dim
    if count == before:
        return coalesced(x)
    indices, values = entries(x)
    if count > before:
        inner = x.shape[before:count]
        within = unravel(positions(prod(inner), indices), inner).repeat(1, len(values))
        indices = cat([indices.repeat_interleave(prod(inner), 1), within])
        return from_entries(indices, values.flatten(0, count - before), x.shape, True)
    inner = x.shape[count:before]
    blocks = values.new_zeros(len(values), prod(inner), *values.shape[1:])
    places = positions(len(values), indices), ravel(indices[count:], inner)
    blocks = blocks.index_put(places, values).view(len(values), *x.shape[count:])
    return coalesced(from_entries(indices[:count], blocks, x.shape))


def find(keys: Tensor, wanted: Tensor) -> Tensor:
    """Returns where each of `wanted` is in the sorted `keys`, or `len(keys)` if it is absent."""
    places = searchsorted(keys.contiguous(), wanted.contiguous())
    return places.where(cat([keys, keys.new_full((1,), -1)])[places] == wanted, len(keys))


def matches(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns every pair of positions at which `wanted` and the sorted `keys` are equal."""
    keys, wanted = keys.contiguous(), wanted.contiguous()
    ends = searchsorted(keys, wanted, right=True)
    counts = ends - searchsorted(keys, wanted)
    first = positions(len(wanted), wanted).repeat_interleave(counts)
    return first, positions(len(first), first) + (ends - counts.cumsum(0))[first]


def read_at(x: Tensor, indices: Tensor) -> Tensor:
    """Returns the elements of a dense or sparse tensor at the coordinates `indices`."""
    if not isinstance(x, SparseTensor):
        return x[indices.unbind()] if len(indices) else x.expand(indices.shape[1], *x.shape).clone()
    own, values = entries(with_sparse_dim(x, len(indices)))
    places = find(ravel(own, x.shape), ravel(indices, x.shape))
    return cat([values, values.new_zeros(1, *values.shape[1:])]).index_select(0, places)


def in_layout(
    x: SparseTensor, target: layout, index_dtype: dtypes.dtype | None = None
) -> SparseTensor:
    """Converts a sparse tensor to a layout. Sparse dims before the last two become batch dims."""
    if x.layout is target:
        return x
    if target is COO:
        return coalesced(x)
    count = x._pattern.indexed_dim
    if count < 2:
        raise RuntimeError(f"{target.name} needs two sparse dims, but the tensor has {count}")
    (indices, values), shape = stored_entries(x), list(x.shape)
    if target is CSC:
        indices, shape[count - 2 : count] = swap_last_two(indices), shape[count - 2 : count][::-1]
    indices, values = entries(from_entries(indices, values, shape))
    *batch, lines, _ = shape[:count]
    counts = ravel(indices[:-1], shape).bincount(minlength=prod(batch) * lines).view(*batch, lines)
    pointers = cat([counts.new_zeros(*batch, 1), counts.cumsum(-1)], -1)
    each = len(values) // max(prod(batch), 1)
    if batch and (pointers[..., -1] != each).any():
        raise RuntimeError(f"all matrices of a {target.name} batch must have equally many entries")
    pattern = Pattern(target, (pointers, indices[-1].view(*batch, each)))
    pattern = pattern.map(lambda index: index.to(index_dtype or x._pattern.indices[0].dtype))
    result = assemble(pattern, values.view(*batch, each, *values.shape[1:]), x.shape)
    return recorded(result, "to_sparse", (x, unchanged))


def in_layout_of(x: SparseTensor, model: SparseTensor) -> SparseTensor:
    return in_layout(x, model.layout, model._pattern.indices[0].dtype)
