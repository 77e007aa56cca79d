"""Kernels that read and write by index, from `cuda_src/indexing/indexing.cuh`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from refflow._cuda.kernels.reductions.sorting import argsort
from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import (
    Body,
    Elements,
    any_complex,
    coordinate,
    copier,
    for_atomics,
    must_add_in_order,
    round_from_wide,
    without,
)
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.ops.indexing import primitives, scatter
from refflow.ops.rules.dims import broadcast_shapes


class Selection:
    """The elements of an array of shape `whole` that some indices select, which form `shape`.

    The indices address the dims `addressed` of the array, and vary along the dims `chosen` of
    `shape`.
    """

    def __init__(
        self, name: str, whole: Shape, indices: Sequence[TensorMeta], first: int, wraps: bool
    ) -> None:
        self.name, self.whole, self.indices, self.wraps = name, whole, indices, wraps
        self.addressed = range(first, first + len(indices))
        self.error: type[Exception] = IndexError
        each = broadcast_shapes(*(index.shape for index in indices))
        after = whole[self.addressed.stop :]
        self.shape, self.chosen = (*whole[:first], *each, *after), range(first, first + len(each))
        self.index_columns = [self._spread(loops.steps(index, each)) for index in indices]
        self.turns = self._spread(dense(each, dtypes.uint8).strides)
        # Only the first element of a slice competes for a write. The others follow its outcome.
        self.contested = tuple(n if d in self.addressed else 1 for d, n in enumerate(whole))
        self.contenders = tuple(n if d in self.chosen else 1 for d, n in enumerate(self.shape))

    def _spread(self, column: Shape) -> Shape:
        return (0,) * self.chosen.start + column + (0,) * (len(self.shape) - self.chosen.stop)

    def column(self, array: TensorMeta) -> Shape:
        """Returns the column of strides for an array that is indexed."""
        steps = loops.steps(array)
        return (
            *steps[: self.addressed.start],
            *[0] * len(self.chosen),
            *steps[self.addressed.stop :],
        )

    def launch(
        self,
        name: str,
        parameters: Sequence[str],
        arrays: Sequence[tuple[TensorMeta, Shape]],
        x: TensorMeta,
        owners: TensorMeta | None = None,
        shape: Shape | None = None,
        **options: Any,
    ) -> Kernel:
        """Returns a kernel that takes `arrays`, each given with its column, and then
        the indices.
        """
        steps, owner_steps = loops.steps(x), loops.steps(owners or x)
        dims = [word for d in self.addressed for word in (self.whole[d], steps[d], owner_steps[d])]
        every = [*parameters, self.indices[0].dtype.name, len(self.indices)]
        body = Body("indexing/indexing", name, every, loops.words(self.wraps, *dims))
        metas = [*(meta for meta, _ in arrays), *self.indices]
        columns = [*(column for _, column in arrays), *self.index_columns]
        columns += [self.turns] if owners else []
        where = " or ".join(f"dimension {d} with size {self.whole[d]}" for d in self.addressed)
        failure = (
            self.error,
            f"{self.name}: index {{value}} is out of range: out of bounds for {where}",
        )
        shape = self.shape if shape is None else shape
        return Elements(body, shape, metas, columns, failure=failure, **options).kernel()


class SelectionAlong(Selection):
    """Selects with one index for each element, as `gather` and `scatter` do."""

    def __init__(self, name: str, whole: Shape, index: TensorMeta, dim: int) -> None:
        self.name, self.whole, self.indices, self.wraps = name, whole, [index], False
        self.addressed, self.error = range(dim, dim + 1), RuntimeError
        self.shape = self.contenders = index.shape
        self.index_columns, self.turns = [loops.steps(index)], coordinate(index.ndim, dim)
        self.contested = whole

    def column(self, array: TensorMeta) -> Shape:
        return without(loops.steps(array), self.addressed)


Write = Callable[[Selection, TensorMeta, TensorMeta, TensorMeta], Kernel | None]


def _read(places: Selection, result: TensorMeta, x: TensorMeta) -> Kernel:
    result = loops.reshaped(result, places.shape)
    arrays = [(result, loops.steps(result)), (x, places.column(x))]
    return places.launch("IndexRead", [loops.as_bits(x)], arrays, x)


def _overwrite(
    places: Selection, result: TensorMeta, x: TensorMeta, values: TensorMeta
) -> Kernel | None:
    if values.dtype is not x.dtype:
        return None
    owners = dense(places.contested, dtypes.int64, result.device)
    claims = [(owners, places.column(owners))]
    vacate, claim = (
        places.launch(
            name, [], claims, x, owners, places.contenders, leader=1, results=0, updated=[0]
        )
        for name in ("Vacate", "Claim")
    )
    arrays = [(result, places.column(result)), (values, loops.steps(values, places.shape)), *claims]
    types = [loops.as_bits(x)] * 2
    write = places.launch(
        "IndexWrite", types, arrays, result, owners, leader=1, results=0, updated=[0]
    )
    new_owners, copy = scratch(owners), copier(result, x)

    def kernel(result: Tensor, x: Tensor, *rest: Tensor) -> None:
        *indices, values = rest
        if result is not x:
            copy(result, x)
        owners = new_owners()
        vacate(owners, *indices)
        claim(owners, *indices)
        write(result, values, owners, *indices)

    return kernel


def _accumulate(
    how: str, places: Selection, result: TensorMeta, x: TensorMeta, values: TensorMeta
) -> Kernel | None:
    if any_complex(x):
        return None
    if how in ("Add", "Multiply") and must_add_in_order(result):
        total, offsets = result, dense(places.shape, dtypes.int64, result.device)
        arrays = [(offsets, loops.steps(offsets)), (total, places.column(total))]
        write = _in_order(
            how, total, values, offsets, places.launch("Destinations", [], arrays, total)
        )
    else:
        total = for_atomics(result)
        arrays = [(total, places.column(total)), (values, loops.steps(values, places.shape))]
        types = [how, total.dtype.name, values.dtype.name]
        write = places.launch("Accumulate", types, arrays, total, leader=1, results=0, updated=[0])
    copy = copier(total, x)

    def kernel(total: Tensor, x: Tensor, *rest: Tensor) -> None:
        *indices, values = rest
        if total is not x:
            copy(total, x)
        write(total, values, *indices)

    return round_from_wide(result, total, kernel)


def _in_order(
    how: str, total: TensorMeta, values: TensorMeta, offsets: TensorMeta, locate: Kernel
) -> Kernel:
    """Returns a kernel of `total`, the values and the indices, that needs no atomics.

    `locate` takes the `offsets`, `total` and the indices, and says where each value goes.
    """
    terms, row = offsets.replace(dtype=values.dtype), offsets.restrided((offsets.numel,), (1,))
    gather, sort = copier(terms, values), argsort(row, row, dim=0, descending=False)
    types = [how, total.dtype.name, values.dtype.name]
    body = Body("indexing/indexing", "AccumulateInOrder", types, loops.words(row.numel))
    metas, columns = [total, terms, row, row], [*[(0,)] * 4, (1,)]
    combine = Elements(body, row.shape, metas, columns, results=0, updated=[0]).kernel()
    new_terms, new_row = scratch(terms), scratch(row)

    def kernel(total: Tensor, values: Tensor, *indices: Tensor) -> None:
        terms, offsets, order = new_terms(), new_row(), new_row()
        locate(offsets, total, *indices)
        gather(terms, values)
        sort(order, offsets)
        combine(total, terms, offsets, order)

    return kernel


def _are_alike(indices: Sequence[TensorMeta]) -> bool:
    return len({index.dtype for index in indices}) == 1


@backend.implements(primitives.index_read)
def index_read(
    result: TensorMeta, x: TensorMeta, indices: Sequence[TensorMeta], *, first: int, wraps: bool
) -> Kernel | None:
    if not _are_alike(indices):
        return None
    return _read(Selection("index_read", x.shape, indices, first, wraps), result, x)


@backend.implements(primitives.gather_along)
def gather_along(result: TensorMeta, x: TensorMeta, index: TensorMeta, *, dim: int) -> Kernel:
    return _read(SelectionAlong("gather", x.shape, index, dim), result, x)


def _write_slices(
    name: str,
    write: Write,
    result: TensorMeta,
    x: TensorMeta,
    indices: Sequence[TensorMeta],
    values: TensorMeta,
    *,
    first: int,
    wraps: bool,
) -> Kernel | None:
    if not _are_alike(indices):
        return None
    return write(
        Selection(name, x.shape, indices, first, wraps), loops.reshaped(result, x.shape), x, values
    )


def _write_elements(
    name: str,
    write: Write,
    result: TensorMeta,
    x: TensorMeta,
    index: TensorMeta,
    src: TensorMeta,
    *,
    dim: int,
) -> Kernel | None:
    return write(SelectionAlong(name, x.shape, index, dim), loops.reshaped(result, x.shape), x, src)


_add = partial(_accumulate, "Add")
_BY_SLICES: dict[Primitive, Write] = {
    primitives.index_write: _overwrite,
    primitives.index_accumulate: _add,
}
_BY_ELEMENTS: dict[Primitive, Write] = {
    scatter._scatter: _overwrite,
    scatter._scatter_add: _add,
    primitives.scatter_product: partial(_accumulate, "Multiply"),
    scatter._scatter_max: partial(_accumulate, "Raise"),
    scatter._scatter_min: partial(_accumulate, "Lower"),
}
for _primitive, _write in _BY_SLICES.items():
    backend.implements(_primitive)(partial(_write_slices, _primitive.name, _write))
for _primitive, _write in _BY_ELEMENTS.items():
    backend.implements(_primitive)(partial(_write_elements, _primitive.name, _write))
