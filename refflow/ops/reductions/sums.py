"""Sums, products, means and truth tests over some dims. Results are contiguous.

`dim` is one dim, a sequence of dims, or None for all. `keepdim` keeps each reduced dim with size 1.
"""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Primitive, Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import (
    as_tuple,
    broadcasts_to,
    parse_varargs,
    reduced_dims,
    reduced_numel,
    reduced_shape,
)
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    REALS,
    as_floating,
    require,
    require_real,
    to_dtype,
)
from refflow.ops.rules.result_meta import contiguous_like


def reduce(
    reduction: Primitive,
    x: Tensor,
    dim: Ints | None,
    keepdim: bool,
    dtype: dtypes.dtype | None = None,
    **attributes: Any,
) -> Tensor:
    """Describes the result, and calls a primitive that reduces over its attribute `dims`."""
    dims = reduced_dims(dim, x)
    result = contiguous_like(x, reduced_shape(x._desc.shape, dims, keepdim), dtype)
    return reduction(result, x, dims=dims, **attributes)


def unsqueeze_reduced(reduced: Tensor, x_meta: TensorMeta, dims: Shape) -> Tensor:
    """Restores the reduced dims with size 1, so that `reduced` broadcasts against the input."""
    return reduced.reshape(reduced_shape(x_meta.shape, dims, keepdim=True))


def as_sum_dtype(input: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    """Casts to the dtype of a sum or product: `dtype` if given, else int64 for integers."""
    return to_dtype(input, dtype or (input.dtype if input.dtype.is_inexact else dtypes.int64))


@op(method=True, out=True)
def sum(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Adds up the elements over `dim`.

    The sum of an empty tensor is 0. Integers and bools are summed as int64.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.sum(dim=0)
    tensor([4, 6])
    """
    if dtype is None and input._desc.itemsize < 8 and not input._desc.dtype.is_inexact:
        total: Tensor = _integer_sum(input, dims=reduced_dims(dim, input), keepdim=keepdim)
        return total
    return reduce(_sum, as_sum_dtype(input, dtype), dim, keepdim)


@decomposition(
    lambda x, dims, keepdim: contiguous_like(
        x, reduced_shape(x.shape, dims, keepdim), dtypes.int64
    ),
    x=lambda: None,
)
def _integer_sum(x: Tensor, *, dims: Shape, keepdim: bool) -> Tensor:
    """Sums bools or narrow integers as int64. A kernel needs no wide copy of them."""
    return x.long().sum(dims, keepdim)


def _sum_gradient(grad: Tensor, x_meta: TensorMeta, dims: Shape) -> Tensor:
    return (unsqueeze_reduced(grad, x_meta, dims) if grad.ndim else grad).expand(x_meta.shape)


@primitive(Rounding.SUM, linear_in=["x"], x=_sum_gradient)
def _sum(x: Array, *, dims: Shape) -> Array:
    return x.sum(dims)


@op("Tensor.")
def sum_to_size(self: Tensor, *size: Ints) -> Tensor:
    """Sums down to the shape `size`, which undoes broadcasting from that shape."""
    shape = parse_varargs(size)
    if not broadcasts_to(shape, self.shape):
        raise RuntimeError(f"size {shape} does not broadcast to shape {tuple(self.shape)}")
    if shape and shape == self.shape:
        return self
    padded = (1,) * (self.ndim - len(shape)) + shape
    dims = tuple(dim for dim in range(self.ndim) if padded[dim] == 1)
    x = as_sum_dtype(self, None)
    return _sum(contiguous_like(x, shape), x, dims=dims)


@op(method=True, out=True)
def mean(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Averages the elements over `dim`.

    The mean of an empty tensor is NaN. Integers raise an error unless `dtype` makes them floats.

    >>> refflow.tensor([[1.0, 2.0], [3.0, 4.0]]).mean(dim=1)
    tensor([1.5000, 3.5000])
    """
    return reduce(_mean, require_inexact(to_dtype(input, dtype or input.dtype)), dim, keepdim)


def _mean_gradient(grad: Tensor, x_meta: TensorMeta, dims: Shape) -> Tensor:
    return _sum_gradient(grad, x_meta, dims) / reduced_numel(x_meta.shape, dims)


@primitive(Rounding.REDUCTION, linear_in=["x"], x=_mean_gradient)
def _mean(x: Array, *, dims: Shape) -> Array:
    return average(x, dims)


def average(x: Array, dims: Shape) -> Array:
    return x.sum(dims, keepdims=True) / np.float64(reduced_numel(x.shape, dims))


def require_inexact(x: Tensor) -> Tensor:
    if not x.dtype.is_inexact:
        raise RuntimeError(f"input must be of a floating or complex dtype, not {x.dtype.name}")
    return x


@op(method=True, out=True)
def prod(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Multiplies the elements over `dim`.

    The product of an empty tensor is 1. Integers and bools are multiplied as int64.

    >>> refflow.tensor([2, 3, 4]).prod()
    tensor(24)
    """
    return reduce(_prod, as_sum_dtype(input, dtype), dim, keepdim)


def _prod_gradient(grad: Tensor, x: Tensor, x_meta: TensorMeta, dims: Shape) -> Tensor:
    """Multiplies all the other elements together.

    Dividing the result by `x` would fail at a zero.
    """
    row, dim = (x, dims[0]) if len(dims) == 1 else (x.flatten(), 0)
    others = _product_before(row, dim) * _product_before(row.flip(dim), dim).flip(dim)
    return unsqueeze_reduced(grad, x_meta, dims) * others.reshape(x.shape).conj()


def _product_before(x: Tensor, dim: int) -> Tensor:
    before = x.new_ones(x.shape)
    if length := builtins.max(x.shape[dim] - 1, 0):
        before.narrow(dim, 1, length).copy_(x.narrow(dim, 0, length).cumprod(dim))
    return before


@primitive(Rounding.REDUCTION, x=_prod_gradient)
def _prod(x: Array, *, dims: Shape) -> Array:
    return x.prod(dims)


@op(method=True, out=True, aliases=["special.logsumexp"], rows=0)
def logsumexp(input: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    """Computes `log Σ exp(x)` over `dim` without overflow.

    The result for an empty tensor is -inf. Integers become floats.

    >>> refflow.tensor([1000.0, 1000.0]).logsumexp(0)
    tensor(1000.6932)
    """
    return reduce(_logsumexp, as_floating(input), dim, keepdim)


def _logsumexp_gradient(grad: Tensor, x: Tensor, result: Tensor, dims: Shape) -> Tensor:
    return (
        unsqueeze_reduced(grad, x._desc, dims)
        * (x - unsqueeze_reduced(result, x._desc, dims)).exp().conj()
    )


@primitive(Rounding.REDUCTION, x=_logsumexp_gradient)
def _logsumexp(x: Array, *, dims: Shape) -> Array:
    peak = x.real.max(dims, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)  # inf - inf would be NaN.
    return peak + np.log(np.exp(x - peak).sum(dims, keepdims=True))


@op(method=True, out=Out.EXACT)
def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Returns whether any element over `dim` is nonzero.

    The result for uint8 is uint8, and `dim=()` reduces no dim.

    >>> refflow.tensor([0, 0, 3]).any()
    tensor(True)
    """
    return _reduce_truth(_any, input, dim, keepdim)


@primitive(Rounding.EXACT)
def _any(x: Array, *, dims: Shape) -> Array:
    return np.asarray(x.any(dims))


@op(method=True, out=Out.EXACT)
def all(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Returns whether every element over `dim` is nonzero.

    The result for uint8 is uint8, and `dim=()` reduces no dim.

    >>> refflow.tensor([1, 0, 3]).all()
    tensor(False)
    """
    return _reduce_truth(_all, input, dim, keepdim)


@primitive(Rounding.EXACT)
def _all(x: Array, *, dims: Shape) -> Array:
    return np.asarray(x.all(dims))


def _reduce_truth(test: Primitive, input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    if dim is not None and not as_tuple(dim):
        truth = input.to(dtypes.bool, copy=True)
    else:
        truth = reduce(test, input.bool(), dim, keepdim)
    return truth.to(dtypes.uint8) if input.dtype is dtypes.uint8 else truth


@op(method=True)
def count_nonzero(input: Tensor, dim: Ints | None = None) -> Tensor:
    """Counts the nonzero elements over `dim`. NaN counts as nonzero."""
    return input.bool().sum(dim)


@op(method=True, out=True)
def nansum(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Adds up the elements over `dim`, and treats NaN as 0."""
    require_real(input)
    if not input.is_floating_point():
        return input.sum(dim, keepdim, dtype=dtype)
    if dtype is not None and not dtype.is_floating_point:
        return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)
    x = to_dtype(input, dtype or input.dtype)
    total: Tensor = _nansum(x, dims=reduced_dims(dim, x), keepdim=keepdim)
    return total


@decomposition(
    lambda x, dims, keepdim: contiguous_like(x, reduced_shape(x.shape, dims, keepdim)),
    x=lambda grad, x, dims: _sum_gradient(grad, x._desc, dims).masked_fill(x.isnan(), 0),
)
def _nansum(x: Tensor, *, dims: Shape, keepdim: bool) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(dims, keepdim)


@op(method=True, out=True)
def nanmean(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Averages the elements over `dim` that are not NaN."""
    dtype = dtype or input.dtype
    require(input.dtype, FLOATS + COMPLEX)
    require(dtype, FLOATS + COMPLEX, "a result")
    total = nansum(input.to(dtype), dim, keepdim, dtype=dtypes.accumulator(dtype))
    return (total / (input == input).sum(dim, keepdim)).to(dtype)


@op(method=True, out=True)
def hash_tensor(
    input: Tensor, dim: Ints | None = (), *, keepdim: bool = False, mode: int = 0
) -> Tensor:
    """Hashes the elements over `dim` to a uint64, regardless of their order.

    The hash is the exclusive "or" of their bits as int64 or float64.
    """
    require(input.dtype, REALS)
    if mode:
        raise RuntimeError(f"mode must be 0, not {mode}")
    for each in reduced_dims(dim, input):
        if not input.shape[each]:
            raise (IndexError if dim else RuntimeError)(
                f"dim {each} of shape {tuple(input.shape)} is empty"
            )
    wide = input.detach().to(dtypes.float64 if input.is_floating_point() else dtypes.int64)
    return reduce(_xor, wide.view(dtypes.uint64), dim, keepdim)


@primitive(Rounding.EXACT)
def _xor(x: Array, *, dims: Shape) -> Array:
    return np.bitwise_xor.reduce(x, dims)
