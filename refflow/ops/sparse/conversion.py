"""Reads the parts of a sparse tensor, copies it, and converts it between layouts and dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from refflow.core.dispatch.op import OPS, op
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import layout as Layout, memory_format
from refflow.ops.rules.dims import parse_varargs
from refflow.ops.sparse import entries as parts
from refflow.ops.sparse.construction import all_zeros, sparse_layout
from refflow.ops.sparse.nodes import recorded, unchanged
from refflow.ops.sparse.tensor import (
    COO,
    CSC,
    CSR,
    RULES,
    SparseTensor,
    assemble,
    implements,
    require_layout,
)

_QUERIES = """
    get_device is_complex is_conj is_floating_point is_neg is_same_size is_signed is_storage
    is_tensor numel result_type typename
"""


@op("Tensor.")
def to_dense(
    self: Tensor, dtype: dtypes.dtype | None = None, *, masked_grad: bool | None = None
) -> Tensor:
    """Returns a dense copy of a sparse tensor, and a dense tensor as it is.

    The gradient is zero outside the stored entries, unless `masked_grad` is False.
    """
    if not isinstance(self, SparseTensor):
        return self.to(dtype)
    count, layout = self._pattern.indexed_dim, self.layout
    indices, values = parts.additive_entries(self._alias() if masked_grad is False else self)
    result = values.new_zeros(prod(self.shape[:count]), *values.shape[1:])
    result = result.index_add_(0, parts.ravel(indices, self.shape), values).view(self.shape)
    result._forget_base()
    if masked_grad is False:
        recorded(result, "to_dense", (self, lambda grad: _sparsified(grad, layout, count)))
    return result.to(dtype)


@op("Tensor.", aliases=["Tensor.to_sparse_coo"])
def to_sparse(
    self: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: Any = None,
    blocksize: Sequence[int] | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    """Converts to a sparse layout, by default COO. Of a dense tensor it stores what is not zero.

    Dims after the first `sparse_dim`, or the last `dense_dim`, stay dense.

    >>> refflow.tensor([0, 7, 0]).to_sparse().indices()
    tensor([[1]])
    """
    layout = sparse_layout(layout or COO)
    if blocksize is not None:
        raise RuntimeError(f"{layout.name} has no blocksize")
    count = sparse_dim if dense_dim is None else self.ndim - dense_dim
    if isinstance(self, SparseTensor):
        if count not in (None, self._pattern.indexed_dim):
            raise RuntimeError("the number of dense dims of a sparse tensor cannot be changed")
        return parts.in_layout(self, layout)
    count = self.ndim if count is None else count
    if not min(self.ndim, 1) <= count <= self.ndim:
        raise RuntimeError(f"a tensor of shape {tuple(self.shape)} cannot have {count} sparse dims")
    return _sparsified(self, layout, count)


def _sparsified(x: Tensor, layout: Layout, count: int) -> Tensor:
    is_stored = (x != 0).reshape(*x.shape[:count], prod(x.shape[count:])).any(-1)
    is_by_columns = layout is CSC and count > 1  # Listing them in that order spares a sort.
    indices = (is_stored.mT if is_by_columns else is_stored).nonzero().t().contiguous()
    indices = parts.swap_last_two(indices) if is_by_columns else indices
    values = parts.read_at(x._alias(), indices)
    result = parts.from_entries(indices, values, x.shape, not is_by_columns)
    return recorded(parts.in_layout(result, layout), "to_sparse", (x, unchanged))


@op("Tensor.")
def to_sparse_csr(self: Tensor, dense_dim: int | None = None) -> Tensor:
    """Converts to compressed sparse rows. All matrices of a batch need equally many entries."""
    return to_sparse(self, layout=CSR, dense_dim=dense_dim)


@op("Tensor.")
def to_sparse_csc(self: Tensor, dense_dim: int | None = None) -> Tensor:
    """Converts to compressed sparse columns. All matrices of a batch need equally many entries."""
    return to_sparse(self, layout=CSC, dense_dim=dense_dim)


@op("Tensor.")
def sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
    """Returns a sparse tensor with the indices of `mask`, and this tensor's values there."""
    pattern = require_layout(mask)._pattern
    if self.shape != mask.shape:
        raise RuntimeError(f"mask has shape {tuple(mask.shape)}, not {tuple(self.shape)}")
    values = parts.read_at(self, parts.coordinates(pattern))
    return parts.with_values(pattern, values.view(require_layout(mask)._stored.shape), self.shape)


@op("Tensor.")
def coalesce(self: Tensor) -> Tensor:
    """Sorts the indices of a COO tensor, and adds up the values of repeated ones."""
    return parts.coalesced(require_layout(self, COO))


@op("Tensor.")
def is_coalesced(self: Tensor) -> bool:
    """Whether the indices of a COO tensor are known to be sorted and distinct."""
    return require_layout(self, COO)._pattern.is_coalesced


def _require_distinct(x: SparseTensor) -> SparseTensor:
    if not parts.is_distinct(x._pattern):
        raise RuntimeError("the tensor is uncoalesced; call coalesce() first")
    return x


@op("Tensor.")
def indices(self: Tensor) -> Tensor:
    """Returns the coordinates of a coalesced COO tensor, with one column for each entry."""
    return _require_distinct(require_layout(self, COO))._indices()


@op("Tensor.")
def values(self: Tensor) -> Tensor:
    """Returns the stored values of a sparse tensor, without a copy. COO must be coalesced."""
    return parts.values_of(_require_distinct(require_layout(self)))


@op("Tensor.")
def crow_indices(self: Tensor) -> Tensor:
    """Returns where each row of a CSR tensor starts among the entries, and where the last ends."""
    return require_layout(self, CSR)._pattern.indices[0]


@op("Tensor.")
def col_indices(self: Tensor) -> Tensor:
    """Returns the column of each entry of a CSR tensor."""
    return require_layout(self, CSR)._pattern.indices[1]


@op("Tensor.")
def ccol_indices(self: Tensor) -> Tensor:
    """Returns where each column of a CSC tensor starts, and where the last one ends."""
    return require_layout(self, CSC)._pattern.indices[0]


@op("Tensor.")
def row_indices(self: Tensor) -> Tensor:
    """Returns the row of each entry of a CSC tensor."""
    return require_layout(self, CSC)._pattern.indices[1]


@op("Tensor.")
def sparse_dim(self: Tensor) -> int:
    """Returns the number of sparse dims, which does not count batch dims."""
    if not isinstance(self, SparseTensor):
        return 0
    return self._pattern.indexed_dim - self._pattern.batch_dim


@op("Tensor.")
def dense_dim(self: Tensor) -> int:
    """Returns the number of dense dims, which follow the sparse ones."""
    return self.ndim - (self._pattern.indexed_dim if isinstance(self, SparseTensor) else 0)


# The sparse forms of other ops

implements("detach")(lambda input: input._alias())
implements("Tensor.is_pinned")(lambda self, *args: self._stored.is_pinned())
implements("is_nonzero")(lambda input: input.to_dense().is_nonzero())
implements("Tensor.type_as")(lambda self, other: self.to(other.device, other.dtype))


# These ops read only metadata.
for _name in _QUERIES.split():
    RULES[OPS[_name]] = OPS[_name].body


def _on_values(name: str, input: SparseTensor, *args: Any, **kwargs: Any) -> Any:
    """Applies a method that copies, casts or moves to the values, and lets the indices follow."""
    if kwargs.pop("memory_format", None) not in (None, memory_format.preserve_format):
        raise RuntimeError("a sparse tensor has no memory format")
    stored = getattr(input._stored, name)(*args, **kwargs)
    if stored is input._stored:
        return input
    pattern = input._pattern
    if stored.device != input.device or name == "clone":
        pattern = pattern.map(lambda index: index.to(stored.device, copy=True))
    truncates = input.dtype.is_inexact and not stored.dtype.is_inexact
    if (truncates or stored.dtype is dtypes.bool) and not parts.is_distinct(pattern):
        # Such a cast of a sum is not the sum of the casts.
        return _on_values(name, parts.coalesced(input), *args, **kwargs)
    return recorded(assemble(pattern, stored, input.shape), name, (input, unchanged))


for _name in "to", "cpu", "cuda", "pin_memory", *dtypes.BY_METHOD:
    RULES[OPS[f"Tensor.{_name}"]] = partial(_on_values, _name)
RULES[OPS["clone"]] = partial(_on_values, "clone")


@implements("Tensor.type")
def _type(self: SparseTensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return ".sparse.".join(self._stored.type().rsplit(".", 1))
    return _on_values("type", self, dtype, *args, **kwargs)


@implements("as_tensor")
def _as_tensor(data: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
    return data.to(device=device, dtype=dtype)


@implements("tensor")
def _tensor(data: Any, **options: Any) -> Tensor:
    if not isinstance(data, SparseTensor):
        raise NotImplementedError("a sequence of sparse tensors cannot be converted; see stack()")
    made = data.detach().to(device=options.get("device"), dtype=options.get("dtype"), copy=True)
    return made.requires_grad_(bool(options.get("requires_grad")))


@implements("Tensor.copy_")
def _copy(self: Tensor, other: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(self, SparseTensor):
        return other.to_dense().to(self).expand(self.shape)
    return require_layout(other, self.layout).to(self.device, self.dtype).clone()


def _zeros(
    input: SparseTensor,
    shape: Sequence[int],
    count: int | None,
    layout: Layout | None = None,
    requires_grad: bool | None = None,
    **options: Any,
) -> Tensor:
    model = input._stored.new_zeros((), dtype=options.get("dtype"), device=options.get("device"))
    if layout is Layout.strided:
        return model.new_zeros(shape, requires_grad=bool(requires_grad))
    made = all_zeros(shape, layout or input.layout, count, dtype=model.dtype, device=model.device)
    if made.layout is not COO:
        made._pattern = made._pattern.map(lambda index: index.to(input._pattern.indices[0].dtype))
    return made.requires_grad_(bool(requires_grad))


@implements("zeros_like", "zero_")
def _zeros_like(input: SparseTensor, **options: Any) -> Tensor:
    return _zeros(input, input.shape, input._pattern.indexed_dim, **options)


@implements("Tensor.new_zeros", "Tensor.new_empty")
def _new_zeros(self: SparseTensor, *size: Any, **options: Any) -> Tensor:
    return _zeros(self, parse_varargs(size), None, **options)


def _filled_like(name: str, input: SparseTensor, **options: Any) -> Tensor:
    function = OPS[name].forms[name]
    if options.get("layout") is Layout.strided:
        return function(input._stored.new_zeros(()).expand(input.shape), **options)  # type: ignore[no-any-return]
    if name == "empty_like" and input.layout is COO:
        return _zeros_like(input, **options)
    input = parts.in_layout(input, sparse_layout(options.pop("layout", None) or input.layout))
    source = input if parts.is_distinct(input._pattern) else parts.coalesced(input)
    stored = function(source._stored, **options)
    pattern = source._pattern.map(lambda index: index.to(stored.device, copy=True))
    return assemble(pattern, stored, input.shape).requires_grad_(stored.requires_grad)


for _name in "empty_like", "ones_like", "randn_like":
    RULES[OPS[_name]] = partial(_filled_like, _name)
