"""Builds sparse tensors from indices and values, and checks that those fit together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from typing import Any, ClassVar

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.metadata import layout as Layout
from refflow.ops.creation.factories import zeros
from refflow.ops.creation.from_data import as_tensor
from refflow.ops.shape.joining import cat, stack
from refflow.ops.sparse.entries import (
    coordinates,
    from_entries,
    in_layout,
    positions,
    ravel,
    swap_last_two,
    with_values,
)
from refflow.ops.sparse.tensor import COO, CSC, CSR, INDEX_NAMES, Pattern, SparseTensor, assemble


class check_sparse_tensor_invariants(ContextDecorator):
    """Makes constructors also check that indices are sorted and distinct where they must be.

    Shapes and the range of the indices are always checked.
    """

    _is_enabled: ClassVar[bool] = False

    def __init__(self, enable: bool = True) -> None:
        self.state = enable
        self._outer: list[bool] = []

    @classmethod
    def is_enabled(cls) -> bool:
        return cls._is_enabled

    @classmethod
    def enable(cls) -> None:
        cls._is_enabled = True

    @classmethod
    def disable(cls) -> None:
        cls._is_enabled = False

    def __enter__(self) -> None:
        self._outer.append(self.is_enabled())
        type(self)._is_enabled = self.state

    def __exit__(self, *error: object) -> None:
        type(self)._is_enabled = self._outer.pop()


def sparse_layout(given: Any) -> Layout:
    if not isinstance(given, Layout):
        raise TypeError(f"layout must be a layout, not {type(given).__name__}")
    if given is Layout.strided:
        raise RuntimeError("layout must be sparse, not strided")
    if given not in INDEX_NAMES:
        raise NotImplementedError(f"the block layout {given.name} is not implemented")
    return given


def all_zeros(
    shape: Sequence[int], layout: Layout, indexed_dim: int | None = None, **options: Any
) -> SparseTensor:
    """Returns a sparse tensor without entries."""
    count = len(shape) if indexed_dim is None else indexed_dim
    values = zeros(0, *shape[count:], **options)
    empty = from_entries(values.new_zeros(count, 0, dtype=dtypes.int64), values, shape)
    return in_layout(empty, sparse_layout(layout))


@op()
def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: dtypes.dtype | None = None,
    device: Device | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """Makes a sparse tensor that has `values[k]` at the coordinates `indices[:, k]`.

    Values at the same coordinates add up. Further dims of `values` are dense dims of the result.
    By default `size` is the smallest that fits.

    >>> refflow.sparse_coo_tensor([[0, 1, 1], [1, 0, 0]], [3, 4, 5]).to_dense()
    tensor([[0, 3],
            [9, 0]])
    """
    if values is None:
        if (size is None) == (indices is None):
            raise TypeError("give indices and values, or only a size")
        shape = indices if size is None else size
        return all_zeros(shape, COO, dtype=dtype, device=device).requires_grad_(requires_grad)
    if device is None and isinstance(indices, Tensor) and not isinstance(values, Tensor):
        device = indices.device
    values = as_tensor(values, dtype, device)
    values = values if values.ndim else values[None]
    indices = as_tensor(indices, dtypes.int64, values.device).detach()
    if indices.ndim != 2:
        raise RuntimeError(f"indices must be sparse_dim x nnz, not {tuple(indices.shape)}")
    if size is None:
        largest = indices.amax(1).tolist() if indices.numel() else [-1] * len(indices)
        size = (*[max(each + 1, 0) for each in largest], *values.shape[1:])
    pattern = Pattern(COO, (indices,), bool(is_coalesced) or len(values) < 2)
    return _finish(pattern, values, size, requires_grad, check_invariants)


@op()
def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """Calls `sparse_csr_tensor` or `sparse_csc_tensor`, as `layout` says."""
    if layout is None or sparse_layout(layout) is COO:
        raise RuntimeError(f"layout must be sparse_csr or sparse_csc, not {layout}")
    values = as_tensor(values, dtype, device)
    pointers, plain = (
        as_tensor(x, None if hasattr(x, "dtype") else dtypes.int64, values.device)
        for x in (compressed_indices, plain_indices)
    )
    if size is None and pointers.ndim:
        sides = pointers.shape[-1] - 1, int(plain.max()) + 1 if plain.numel() else 0
        sides = sides if layout is CSR else sides[::-1]
        size = (*pointers.shape[:-1], *sides, *values.shape[pointers.ndim :])
    pattern = Pattern(layout, (pointers, plain))
    return _finish(pattern, values, size or (), requires_grad, check_invariants)


@op()
def sparse_csr_tensor(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """Makes a matrix of compressed sparse rows, or a batch of them.

    Row `i` has the entries from `crow_indices[i]` up to `crow_indices[i + 1]`.

    >>> refflow.sparse_csr_tensor([0, 1, 3], [1, 0, 1], [3, 4, 5]).to_dense()
    tensor([[0, 3],
            [4, 5]])
    """
    build = _builder(CSR, layout, dtype, device, requires_grad, check_invariants)
    return build(crow_indices, col_indices, values, size)


@op()
def sparse_csc_tensor(
    ccol_indices: Any,
    row_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """Makes a matrix of compressed sparse columns. It is `sparse_csr_tensor`, transposed."""
    build = _builder(CSC, layout, dtype, device, requires_grad, check_invariants)
    return build(ccol_indices, row_indices, values, size)


def _builder(own: Layout, given: Any, *options: Any) -> Callable[..., Tensor]:
    if given not in (None, own):
        raise RuntimeError(f"layout must be {own.name}, not {given}")
    named = dict(
        zip(("dtype", "device", "requires_grad", "check_invariants"), options, strict=True)
    )
    return lambda *parts: sparse_compressed_tensor(*parts, layout=own, **named)


@op("sparse.")
def spdiags(diagonals: Tensor, offsets: Tensor, shape: Sequence[int], layout: Any = None) -> Tensor:
    """Makes a matrix that has `diagonals[k, j]` in column `j` of the diagonal `offsets[k]`."""
    diagonals = diagonals[None] if diagonals.ndim == 1 else diagonals
    shifts = offsets.flatten().tolist()
    if diagonals.ndim != 2 or len(shape) != 2 or offsets.dtype is not dtypes.int64:
        raise RuntimeError("diagonals and shape must describe matrices, and offsets must be int64")
    if len(shifts) != len(diagonals) or len(set(shifts)) != len(shifts):
        raise RuntimeError(
            f"{len(diagonals)} diagonals need as many distinct offsets, not {shifts}"
        )
    columns = positions(min(shape[1], diagonals.shape[1]), diagonals)
    indices, values = [columns.new_zeros(2, 0)], [diagonals.new_zeros(0)]
    for diagonal, shift in zip(diagonals, shifts, strict=True):
        kept = columns[max(shift, 0) : max(shape[0] + shift, 0)]
        indices.append(stack([kept - shift, kept]))
        values.append(diagonal[kept])
    return in_layout(
        from_entries(cat(indices, 1), cat(values), shape), sparse_layout(layout or COO)
    )


def _finish(
    pattern: Pattern, values: Tensor, size: Sequence[int], requires_grad: bool, checks: bool | None
) -> Tensor:
    check_parts(pattern, values, tuple(size))
    if check_sparse_tensor_invariants.is_enabled() if checks is None else checks:
        _check_order(pattern, size)
    if requires_grad and (pattern.layout is not COO or not values.requires_grad):
        return assemble(pattern, values, size).requires_grad_()
    return with_values(pattern, values, size)


def check_parts(
    pattern: Pattern, values: Tensor, shape: tuple[int, ...], reads_indices: bool = True
) -> None:
    """Raises unless the parts have matching shapes, and every index is in range."""
    first, last = pattern.indices[0], pattern.indices[-1]
    count, batch = pattern.indexed_dim, pattern.batch_dim
    if values._is_sparse_layout:
        raise RuntimeError("values must be dense")
    if first.dtype is not last.dtype or first.dtype not in (dtypes.int32, dtypes.int64):
        found = f"{first.dtype.name} and {last.dtype.name}"
        raise RuntimeError(f"the indices must both be int32 or both be int64, not {found}")
    if not first.ndim or not last.ndim or len(shape) < count:
        raise RuntimeError(f"size {shape} does not have the {count} dims that the indices address")
    nnz, compressed = last.shape[-1], batch + (pattern.layout is CSC)
    expected = [(count, nnz), (nnz, *shape[count:])]
    if pattern.layout is not COO:
        outer = shape[:batch]
        expected = [(*outer, shape[compressed] + 1), (*outer, nnz), (*outer, *expected[1])]
    names = *INDEX_NAMES[pattern.layout], "values"
    for name, part, wanted in zip(names, (*pattern.indices, values), expected, strict=True):
        if part.shape != wanted:
            raise RuntimeError(
                f"for size {shape} and {nnz} entries, {name} must have shape {wanted}, "
                f"not {tuple(part.shape)}"
            )
    if values.is_meta or not reads_indices:
        return
    if pattern.layout is COO:
        indexed = list(enumerate(first))
    else:
        if ((first[..., 0] != 0) | (first[..., -1] != nnz)).any() or (first.diff() < 0).any():
            raise RuntimeError(f"{names[0]} must rise from 0 to the number of entries, {nnz}")
        indexed = [(batch + (pattern.layout is CSR), last)]
    for dim, index in indexed if last.numel() else ():
        for extreme in int(index.min()), int(index.max()):
            if not 0 <= extreme < shape[dim]:
                raise RuntimeError(f"index {extreme} is out of range for dim {dim} of size {shape}")


def _check_order(pattern: Pattern, shape: Sequence[int]) -> None:
    if pattern.layout is COO and not pattern.is_coalesced:
        return
    indices, sizes = coordinates(pattern), list(shape[: pattern.indexed_dim])
    if pattern.layout is CSC:
        indices, sizes[-2:] = swap_last_two(indices), sizes[-2:][::-1]
    if (ravel(indices, sizes).diff() <= 0).any():
        raise RuntimeError(f"{INDEX_NAMES[pattern.layout][-1]} must be sorted and distinct")
