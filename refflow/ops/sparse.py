"""refflow's only sparse tensor: the gradient of an embedding with `sparse=True`."""

from __future__ import annotations

from typing import Any, Self

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor
from refflow.core.tensor.base import new_uninitialised, wrap
from refflow.core.tensor.metadata import dense, layout
from refflow.core.tensor.storage import Array, Storage
from refflow.core.trees import replace_tensors, tensors_in
from refflow.ops.shape.joining import cat


@op("Tensor.")
def to_dense(self: Tensor) -> Tensor:
    """Returns a dense copy of a sparse gradient, and any other tensor as it is."""
    return self


class SparseRows(Tensor):
    """A sparse matrix: zeros, with each row of `values` added to the row that `rows` gives.

    It stays sparse when it is added to another, scaled, cast or copied. Any other op reads it as
    the dense matrix, and cannot write to it.
    """

    is_sparse = _overrides_data = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made: Self = new_uninitialised(cls)
        return made

    def __init__(self, rows: Tensor, values: Tensor, height: int, coalesced: bool = False) -> None:
        whole = dense((height, values.shape[1]), values.dtype, values.device)
        self._become(wrap(Storage(whole.nbytes), 0, whole))  # It has no memory of its own.
        self._hold(rows, values, coalesced)

    def _hold(self, rows: Tensor, values: Tensor, coalesced: bool) -> Self:
        self._rows, self._entries, self._coalesced = rows, values, coalesced
        return self

    def _like(self, values: Tensor) -> SparseRows:
        return SparseRows(self._rows.to(values.device), values, len(self), self._coalesced)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        tensors = tensors_in(given)
        matrices = [x._read_only() if isinstance(x, SparseRows) else x for x in tensors]
        args, kwargs = replace_tensors(given, matrices)
        result = func(*args, **kwargs)
        # An op that returns its argument, as `as_tensor` does, returns the sparse one.
        return next((x for x, y in zip(tensors, matrices, strict=True) if y is result), result)

    def _read_only(self) -> Tensor:
        matrix = self.to_dense()
        matrix._storage.read_only = True
        return matrix

    def _numbers(self) -> Array:
        return self.to_dense()._numbers()

    def numpy(self, *, force: bool = False) -> Array:
        return self._read_only().numpy(force=force)

    @property
    def layout(self) -> layout:
        return layout.sparse_coo

    def to_dense(self) -> Tensor:
        return self._entries.new_zeros(self.shape).index_add_(0, self._rows, self._entries)

    def coalesce(self) -> SparseRows:
        """Returns the same matrix with sorted row indices, each of which occurs once."""
        if self._coalesced:
            return self
        rows, places = self._rows.unique(return_inverse=True)
        sums = self._entries.new_zeros(len(rows), self.shape[1])
        return SparseRows(rows, sums.index_add_(0, places, self._entries), len(self), True)

    def is_coalesced(self) -> bool:
        return self._coalesced

    def _indices(self) -> Tensor:
        return self._rows.unsqueeze(0)

    def _values(self) -> Tensor:
        return self._entries

    def _nnz(self) -> int:
        return len(self._rows)

    def indices(self) -> Tensor:
        return self._only_coalesced("indices")._indices()

    def values(self) -> Tensor:
        return self._only_coalesced("values")._values()

    def _only_coalesced(self, caller: str) -> Self:
        if not self._coalesced:
            raise RuntimeError(f"{caller}(): a row may be named twice; call coalesce() first")
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, other: Tensor) -> None:
        raise RuntimeError("the data of a sparse gradient cannot be replaced")

    def detach(self) -> Self:
        return self

    def clone(self, **options: Any) -> SparseRows:
        return SparseRows(self._rows.clone(), self._entries.clone(), len(self), self._coalesced)

    def to(self, *targets: Any, **options: Any) -> SparseRows:
        values = self._entries.to(*targets, **options)
        return self if values is self._entries else self._like(values)

    def zero_(self) -> Self:
        return self._hold(self._rows[:0], self._entries[:0], True)

    def mul_(self, other: Any) -> Self:
        if isinstance(other, Tensor) and other.numel() != 1:
            raise RuntimeError("mul_(): a sparse gradient can only be scaled, by one number")
        self._values().mul_(other)
        return self

    def div_(self, other: Any, *, rounding_mode: str | None = None) -> Self:
        if rounding_mode is not None:
            raise RuntimeError("div_(): a sparse gradient cannot be divided with rounding")
        return self.mul_(1 / other)

    __imul__, __itruediv__ = mul_, div_

    def __neg__(self) -> SparseRows:
        return self._like(-self._entries)

    def __add__(self, other: Any) -> Tensor:
        if not isinstance(other, SparseRows) or other.shape != self.shape:
            return self.to_dense().add(other)
        rows, values = cat([self._rows, other._rows]), cat([self._entries, other._entries])
        return SparseRows(rows, values, len(self))

    def __iadd__(self, other: Any) -> Any:
        return self + other

    def __repr__(self) -> str:
        return (
            f"tensor(indices={self._indices()}, values={self._entries}, size={tuple(self.shape)}, "
            f"nnz={self._nnz()}, layout={self.layout})"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return SparseRows, (self._rows, self._entries, len(self), self._coalesced)

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseRows:
        return self.clone()
