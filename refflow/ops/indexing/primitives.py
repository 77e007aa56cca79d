"""The primitives that read and write by index. The gradient of each is another of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from refflow.core.dispatch.primitive import Primitive, Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.creation.ranges import arange
from refflow.ops.rules.batching import ALONG_DIMS, batching_rule, for_each_sample, with_rank
from refflow.ops.rules.dims import at_least_1d, broadcast_all, out_of_bounds, wrap_dim
from refflow.ops.rules.operands import same_dtype, to_dtype
from refflow.ops.rules.result_meta import contiguous_like, dense_like, destination


def check_bounds(
    index: Array, dim: int, size: int, wraps: bool, error: type[Exception] = IndexError
) -> None:
    outside = index[(index < (-size if wraps else 0)) | (index >= size)]
    if outside.size:
        raise error(out_of_bounds(outside[0], dim, size))


def _check_dtype(index: Tensor) -> None:
    if index.dtype not in (dtypes.int64, dtypes.int32) and index.numel():
        raise RuntimeError(f"index must be int64 or int32, not {index.dtype.name}")


# These primitives have one index for each element, as `gather` and `scatter` do.


def gather_operands(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    """Checks the operands of a gather or scatter, and gives them at least one dim and int64
    indices.
    """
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
    sizes, limits = inner._desc.shape, outer._desc.shape
    if len(sizes) != len(limits):
        return False
    for dim in range(len(sizes)):
        if dim != apart_from and sizes[dim] > limits[dim]:
            return False
    return True


def index_along(index: Array, dim: int, size: int) -> tuple[Array, ...]:
    """Returns a NumPy index: each element's own position, with the one along `dim` taken from
    `index`.
    """
    check_bounds(index, dim, size, wraps=False, error=RuntimeError)
    own = np.indices(index.shape, sparse=True)
    return (*own[:dim], index, *own[dim + 1 :])


def _gather_gradient(grad: Tensor, x_meta: TensorMeta, index: Tensor, dim: int) -> Tensor:
    return grad.new_zeros(x_meta.shape).scatter_add_(
        dim, index, grad if grad.ndim == index.ndim else grad.reshape(index.shape)
    )


@primitive(Rounding.EXACT, linear_in=["x"], x=_gather_gradient)
def gather_along(x: Array, index: Array, *, dim: int) -> Array:
    return x[index_along(index, dim, x.shape[dim])]


def apply_scatter(
    write: Primitive, input: Tensor, dim: int, index: Tensor, src: Tensor, out: Tensor | None = None
) -> Tensor:
    same_dtype(input=input, src=src)
    x, dim, places = gather_operands(input, dim, index)
    src = at_least_1d(src)
    if not index.numel():
        src = src.flatten()[:0].view(places.shape)
    elif not x._desc.numel:  # No kernel will run to check the bounds.
        raise RuntimeError(f"index is out of bounds for dimension {dim} with size 0")
    elif not _within(places, src):
        raise RuntimeError(
            f"index of shape {tuple(index.shape)} exceeds src of shape {tuple(src.shape)}"
        )
    elif src.shape != places.shape:
        src = src[tuple(map(slice, places.shape))]
    result = destination(
        contiguous_like(input, input.shape), out if x is input else None, any_strides=True
    )
    return write(result, x, places, src, dim=dim)


def _factor_gradient(grad: Tensor, x: Tensor, index: Tensor, src: Tensor, dim: int) -> Tensor:
    """Multiplies `grad` by all the other factors that are scattered to the same position.

    Division would fail for zeros and for a position's only infinity or NaN, so those are counted
    instead.
    """

    def count_others(holds: Tensor) -> Tensor:
        ones = holds.long()
        return index.new_zeros(x.shape).scatter_add(dim, index, ones).gather(dim, index) - ones

    def product(factors: Tensor) -> Tensor:
        return x.scatter(dim, index, factors, reduce="multiply").gather(dim, index)

    is_zero, is_special = src == 0, ~src.isfinite()
    is_alone = is_special & (count_others(is_special) == 0)
    nonzero = src.masked_fill(is_zero, 1)
    others = product(nonzero.masked_fill(is_alone, 1)).where(is_alone, product(nonzero) / nonzero)
    return grad.gather(dim, index) * others.where(count_others(is_zero) == 0, 0).conj()


@primitive(
    Rounding.REDUCTION,
    writes_part=True,
    x=lambda grad, index, src, dim: at_least_1d(grad).scatter(
        dim, index, src.conj(), reduce="multiply"
    ),
    src=_factor_gradient,
)
def scatter_product(x: Array, index: Array, src: Array, *, dim: int) -> Array:
    np.multiply.at(x, index_along(index, dim, x.shape[dim]), src)
    return x


ALONG_DIMS.update([gather_along, scatter_product])


# These primitives have one index for each slice. `indices` broadcast together, and address
# consecutive dims from `first`.


def _key(x: Array, indices: list[Array], first: int, wraps: bool) -> tuple[Any, ...]:
    for dim, index in enumerate(indices, first):
        check_bounds(index, dim, x.shape[dim], wraps)
    return (*[slice(None)] * first, *indices)


def _index_read_gradient(
    grad: Tensor, x_meta: TensorMeta, indices: list[Tensor], first: int, wraps: bool
) -> Tensor:
    zeros = grad.new_zeros(()).expand(x_meta.shape)
    return index_accumulate(
        contiguous_like(grad, x_meta.shape), zeros, indices, grad, first=first, wraps=wraps
    )


@primitive(Rounding.EXACT, linear_in=["x"], x=_index_read_gradient)
def index_read(x: Array, indices: list[Array], *, first: int, wraps: bool) -> Array:
    return x[_key(x, indices, first, wraps)]


def indexed_shape(shape: Shape, indices: Sequence[Tensor], first: int) -> Shape:
    try:
        chosen = broadcast_all([index._desc.shape for index in indices])
    except RuntimeError as error:
        raise IndexError(f"the indices' {error}") from None
    return (*shape[:first], *chosen, *shape[first + len(indices) :])


def _values_gradient(grad: Tensor, indices: list[Tensor], first: int, wraps: bool) -> Tensor:
    result = contiguous_like(grad, indexed_shape(grad.shape, indices, first))
    return index_read(result, grad, indices, first=first, wraps=wraps)


def _untouched_gradient(grad: Tensor, indices: list[Tensor], first: int, wraps: bool) -> Tensor:
    return index_write(
        dense_like(grad), grad, indices, grad.new_zeros(()), first=first, wraps=wraps
    )


@primitive(
    Rounding.EXACT,
    linear_in=[("x", "values")],
    writes_part=True,
    x=_untouched_gradient,
    values=_values_gradient,
)
def index_write(x: Array, indices: list[Array], values: Array, *, first: int, wraps: bool) -> Array:
    x[_key(x, indices, first, wraps)] = values
    return x


@primitive(
    Rounding.SUM,
    linear_in=[("x", "values")],
    writes_part=True,
    x=lambda grad: grad,
    values=_values_gradient,
)
def index_accumulate(
    x: Array, indices: list[Array], values: Array, *, first: int, wraps: bool
) -> Array:
    np.add.at(x, _key(x, indices, first, wraps), values)
    return x


def _index_of_each_sample(indices: list[Tensor], size: int) -> list[Tensor]:
    """Aligns batched indices, and puts one before them that selects each index's own sample."""
    rank = max(index.ndim for index in indices)
    samples = arange(size, device=indices[0].device)
    return [with_rank(index, rank) for index in (samples, *indices)]


@batching_rule(index_read)
def _batched_read(
    result: TensorMeta, x: Tensor, indices: list[Tensor], first: int, wraps: bool
) -> Tensor:
    if all(len(index) == 1 for index in indices):
        return index_read(result, x, [index[0] for index in indices], first=first + 1, wraps=wraps)
    indices = _index_of_each_sample(indices, len(x))
    x, indices = (x[0], indices[1:]) if len(x) == 1 else (x.movedim(0, first), indices)
    meta = contiguous_like(x, indexed_shape(x.shape, indices, first))
    return index_read(meta, x, indices, first=first, wraps=wraps).movedim(first, 0)


def _batched_write(
    write: Primitive,
    result: TensorMeta,
    x: Tensor,
    indices: list[Tensor],
    values: Tensor,
    first: int,
    wraps: bool,
) -> Tensor:
    x = for_each_sample(x, result.shape[0]).movedim(0, first)
    indices = _index_of_each_sample(indices, result.shape[0])
    values = with_rank(values, len(indexed_shape(x.shape, indices, first))).movedim(0, first)
    written = write(contiguous_like(x, x.shape), x, indices, values, first=first, wraps=wraps)
    return written.movedim(first, 0)


batching_rule(index_write)(partial(_batched_write, index_write))
batching_rule(index_accumulate)(partial(_batched_write, index_accumulate))


def as_row(index: Tensor) -> Tensor:
    _check_dtype(index)
    if index.ndim > 1:
        raise IndexError(f"index must be a vector, not of shape {tuple(index.shape)}")
    return to_dtype(at_least_1d(index), dtypes.int64)


def require_int64(index: Tensor) -> Tensor:
    if index.dtype is not dtypes.int64:
        raise RuntimeError(f"index must be int64, not {index.dtype.name}")
    return index
