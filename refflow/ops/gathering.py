"""Reading and writing the elements that a tensor of indices names. Every index is checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core import dtypes
from refflow.core.dtypes import Number
from refflow.core.layout import Layout, Shape
from refflow.core.op import Out, op
from refflow.core.primitive import Kind, Primitive, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.dims import at_least_1d, broadcast_all, out_of_bounds, wrap_dim
from refflow.ops.rules.layouts import destination, fresh, like
from refflow.ops.rules.operands import fitting, same_dtype, to_dtype


def check_bounds(
    index: Array, dim: int, size: int, wraps: bool, error: type[Exception] = IndexError
) -> None:
    outside = index[(index < (-size if wraps else 0)) | (index >= size)]
    if outside.size:
        raise error(out_of_bounds(outside[0], dim, size))


def _check_dtype(index: Tensor) -> None:
    if index.dtype not in (dtypes.int64, dtypes.int32) and index.numel():
        raise RuntimeError(f"index must be int64 or int32, not {index.dtype.name}")


# One index for each element of the result: `gather` and `scatter`.


def _aligned(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    """The operands of a gather or a scatter, checked, with at least one dim and int64 indices."""
    dim = wrap_dim(dim, x)
    _check_dtype(index)
    x, index = at_least_1d(x), to_dtype(at_least_1d(index), dtypes.int64)
    if not index.numel():
        return x, dim, index.view([0] * x.ndim)
    if not _within(index, x, apart_from=dim):
        raise RuntimeError(
            f"index of shape {tuple(index.shape)} does not fit inside input of shape "
            f"{tuple(x.shape)}, apart from dimension {dim}"
        )
    return x, dim, index


def _within(inner: Tensor, outer: Tensor, apart_from: int | None = None) -> bool:
    sizes, limits = inner._layout.shape, outer._layout.shape
    if len(sizes) != len(limits):
        return False
    for dim in range(len(sizes)):
        if sizes[dim] > limits[dim] and dim != apart_from:
            return False
    return True


def places_along(index: Array, dim: int, size: int) -> tuple[Array, ...]:
    """For each element of `index` its own position, but along `dim` the one that it holds."""
    check_bounds(index, dim, size, wraps=False, error=RuntimeError)
    own = np.indices(index.shape, sparse=True)
    return (*own[:dim], index, *own[dim + 1 :])


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For `dim=1`, `result[i, j] = input[i, index[i, j]]`. The result has the shape of `index`."""
    if sparse_grad:
        raise NotImplementedError("sparse_grad is not implemented")
    x, dim, places = _aligned(input, dim, index)
    return take_along(fresh(x, index.shape), x, places, dim=dim)


def _gather_gradient(grad: Tensor, x_layout: Layout, index: Tensor, dim: int) -> Tensor:
    return grad.new_zeros(x_layout.shape).scatter_add_(
        dim, index, grad if grad.ndim == index.ndim else grad.reshape(index.shape)
    )


@primitive(Kind.MOVES, x=_gather_gradient)
def take_along(x: Array, index: Array, *, dim: int) -> Array:
    return x[places_along(index, dim, x.shape[dim])]


@op(method=True, inplace=True, out=Out.EXACT)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For `dim=1`, `result[i, index[i, j]] = src[i, j]`. The last write to a place wins.

    With `reduce`, "add" or "multiply", they are all combined with what was there instead.
    """
    writers = {None: _scatter, "add": _scatter_add, "multiply": scatter_product}
    if reduce not in writers:
        raise RuntimeError(f"reduce must be 'add' or 'multiply', not {reduce!r}")
    if (src := value if src is None else src) is None:
        raise TypeError("the argument src is missing")
    if not isinstance(src, Tensor):
        src = input.new_full((), src).expand(index.shape)
    return scattered(writers[reduce], input, dim, index, src, out)


@op(method=True, inplace=True, out=Out.EXACT)
def scatter_add(
    input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """For `dim=1`, `result[i, index[i, j]] += src[i, j]`: the transpose of `gather`."""
    return scattered(_scatter_add, input, dim, index, src, out)


def scattered(
    write: Primitive, input: Tensor, dim: int, index: Tensor, src: Tensor, out: Tensor | None = None
) -> Tensor:
    same_dtype(input=input, src=src)
    x, dim, places = _aligned(input, dim, index)
    src = at_least_1d(src)
    if not index.numel():
        src = src.flatten()[:0].view(places.shape)
    elif not _within(places, src):
        raise RuntimeError(
            f"index of shape {tuple(index.shape)} exceeds src of shape {tuple(src.shape)}"
        )
    elif src.shape != places.shape:
        src = src[tuple(map(slice, places.shape))]
    result = destination(fresh(input, input.shape), out if x is input else None, any_strides=True)
    return write(result, x, places, src, dim=dim)


@primitive(
    Kind.MOVES,
    edits=True,
    x=lambda grad, index, dim: at_least_1d(grad).scatter(dim, index, 0),
    src=lambda grad, index, dim: grad.gather(dim, index),
)
def _scatter(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    x[places_along(index, dim, x.shape[dim])] = src
    return x


@primitive(
    Kind.SUMS,
    edits=True,
    x=lambda grad: at_least_1d(grad),
    src=lambda grad, index, dim: grad.gather(dim, index),
)
def _scatter_add(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    np.add.at(x, places_along(index, dim, x.shape[dim]), src)
    return x


def _factor_gradient(grad: Tensor, x: Tensor, index: Tensor, src: Tensor, dim: int) -> Tensor:
    """The product of all else that lands in the same place.

    Zeros are counted and not divided, and neither is a place's only infinity or NaN.
    """

    def others_that(holds: Tensor) -> Tensor:
        ones = holds.long()
        return index.new_zeros(x.shape).scatter_add(dim, index, ones).gather(dim, index) - ones

    def product(factors: Tensor) -> Tensor:
        return x.scatter(dim, index, factors, reduce="multiply").gather(dim, index)

    is_zero, is_special = src == 0, ~src.isfinite()
    is_alone = is_special & (others_that(is_special) == 0)
    nonzero = src.masked_fill(is_zero, 1)
    others = product(nonzero.masked_fill(is_alone, 1)).where(is_alone, product(nonzero) / nonzero)
    return grad.gather(dim, index) * others.where(others_that(is_zero) == 0, 0).conj()


@primitive(
    Kind.REDUCES,
    edits=True,
    x=lambda grad, index, src, dim: at_least_1d(grad).scatter(
        dim, index, src.conj(), reduce="multiply"
    ),
    src=_factor_gradient,
)
def scatter_product(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    np.multiply.at(x, places_along(index, dim, x.shape[dim]), src)
    return x


# One index for each slice. `indices` broadcast together, and address consecutive dims from `first`.


def _key(x: Array, indices: list[Array], first: int, wraps: bool) -> tuple[Any, ...]:
    for dim, index in enumerate(indices, first):
        check_bounds(index, dim, x.shape[dim], wraps)
    return (*[slice(None)] * first, *indices)


def _take_gradient(
    grad: Tensor, x_layout: Layout, indices: list[Tensor], first: int, wraps: bool
) -> Tensor:
    zeros = grad.new_zeros(()).expand(x_layout.shape)
    return put_add(fresh(grad, x_layout.shape), zeros, indices, grad, first=first, wraps=wraps)


@primitive(Kind.MOVES, x=_take_gradient)
def take(x: Array, indices: list[Array], *, first: int, wraps: bool) -> Array:
    return x[_key(x, indices, first, wraps)]


def taken_shape(shape: Shape, indices: Sequence[Tensor], first: int) -> Shape:
    try:
        chosen = broadcast_all([index._layout.shape for index in indices])
    except RuntimeError as error:
        raise IndexError(f"the indices' {error}") from None
    return (*shape[:first], *chosen, *shape[first + len(indices) :])


def _values_gradient(grad: Tensor, indices: list[Tensor], first: int, wraps: bool) -> Tensor:
    result = fresh(grad, taken_shape(grad.shape, indices, first))
    return take(result, grad, indices, first=first, wraps=wraps)


def _untouched_gradient(grad: Tensor, indices: list[Tensor], first: int, wraps: bool) -> Tensor:
    return put(like(grad), grad, indices, grad.new_zeros(()), first=first, wraps=wraps)


@primitive(Kind.MOVES, edits=True, x=_untouched_gradient, values=_values_gradient)
def put(x: Array, indices: list[Array], values: Array, *, first: int, wraps: bool) -> Array:
    x[_key(x, indices, first, wraps)] = values
    return x


@primitive(Kind.SUMS, edits=True, x=lambda grad: grad, values=_values_gradient)
def put_add(x: Array, indices: list[Array], values: Array, *, first: int, wraps: bool) -> Array:
    np.add.at(x, _key(x, indices, first, wraps), values)
    return x


def as_row(index: Tensor) -> Tensor:
    _check_dtype(index)
    if index.ndim > 1:
        raise IndexError(f"index must be a vector, not of shape {tuple(index.shape)}")
    return to_dtype(at_least_1d(index), dtypes.int64)


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that `index` lists. No index may be negative."""
    dim, x, indices = wrap_dim(dim, input), at_least_1d(input), [as_row(index)]
    chosen = take(
        fresh(x, taken_shape(x._layout.shape, indices, dim)), x, indices, first=dim, wraps=False
    )
    return chosen if input.ndim else chosen.view(())


@op(method=True, inplace=True, out=Out.EXACT)
def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Adds `alpha` times slice `i` of `source` to slice `index[i]`: `index_select` transposed."""
    same_dtype(input=input, source=source)
    dim, x, indices = wrap_dim(dim, input), at_least_1d(input), [as_row(index)]
    values = at_least_1d(source if alpha == 1 else source * fitting(alpha, x.dtype, "alpha"))
    if values.shape != (wanted := taken_shape(x._layout.shape, indices, dim)):
        raise RuntimeError(f"source must have shape {wanted}, not {tuple(source.shape)}")
    added = put_add(
        destination(fresh(x, x.shape), out, any_strides=True),
        x,
        indices,
        values,
        first=dim,
        wraps=False,
    )
    return added if input.ndim else added.view(())
