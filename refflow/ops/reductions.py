"""Sums, products and statistics over some dims. Results are contiguous.

`dim` is one dim, several, or None for all. `keepdim` leaves each of them in place with size 1.
"""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np

from refflow.core import dtypes
from refflow.core.arguments import Ints
from refflow.core.layout import Layout, Shape
from refflow.core.op import Out, op
from refflow.core.primitive import Kind, Primitive, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.core.user_warnings import warn
from refflow.ops.rules.dims import (
    as_tuple,
    broadcasts_to,
    count,
    reduced_dims,
    reduced_shape,
    spread,
)
from refflow.ops.rules.layouts import fresh
from refflow.ops.rules.operands import as_floating, to_dtype


def reduce(
    reduction: Primitive,
    x: Tensor,
    dim: Ints | None,
    keepdim: bool,
    dtype: dtypes.dtype | None = None,
    **attributes: Any,
) -> Tensor:
    """Calls a primitive that reduces its attribute `dims`."""
    dims = reduced_dims(dim, x)
    result = fresh(x, reduced_shape(x._layout.shape, dims, keepdim), dtype)
    return reduction(result, x, dims=dims, **attributes)


def kept(reduced: Tensor, x_layout: Layout, dims: Shape) -> Tensor:
    """A reduction's result or gradient as if by `keepdim`, so that it broadcasts over the input."""
    return reduced.reshape(reduced_shape(x_layout.shape, dims, keepdim=True))


def accumulated(input: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    """Sums and products of integers and bools are int64, unless `dtype` asks for another."""
    return to_dtype(input, dtype or (input.dtype if input.dtype.is_inexact else dtypes.int64))


@op(method=True, out=True)
def sum(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """The sum, which is 0 of nothing. Integers and bools are summed as int64."""
    return reduce(_sum, accumulated(input, dtype), dim, keepdim)


def _sum_gradient(grad: Tensor, x_layout: Layout, dims: Shape) -> Tensor:
    return (kept(grad, x_layout, dims) if grad.ndim else grad).expand(x_layout.shape)


@primitive(Kind.SUMS, x=_sum_gradient)
def _sum(x: Array, *, dims: Shape) -> Array:
    return x.sum(dims)


@op("Tensor.")
def sum_to_size(self: Tensor, *size: Ints) -> Tensor:
    """Undoes broadcasting: sums over every dim that `size` lacks or has as 1."""
    shape = spread(size)
    if not broadcasts_to(shape, self.shape):
        raise RuntimeError(f"size {shape} does not broadcast to shape {tuple(self.shape)}")
    if shape and shape == self.shape:
        return self
    padded = (1,) * (self.ndim - len(shape)) + shape
    dims = tuple(dim for dim in range(self.ndim) if padded[dim] == 1)
    x = accumulated(self, None)
    return _sum(fresh(x, shape), x, dims=dims)


@op(method=True, out=True)
def mean(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """The mean, which is NaN of nothing. Integers are refused unless `dtype` makes them floats."""
    return reduce(_mean, _inexact(to_dtype(input, dtype or input.dtype)), dim, keepdim)


def _mean_gradient(grad: Tensor, x_layout: Layout, dims: Shape) -> Tensor:
    return _sum_gradient(grad, x_layout, dims) / count(x_layout.shape, dims)


@primitive(Kind.REDUCES, x=_mean_gradient)
def _mean(x: Array, *, dims: Shape) -> Array:
    return _average(x, dims)


def _average(x: Array, dims: Shape) -> Array:
    return x.sum(dims, keepdims=True) / np.float64(count(x.shape, dims))


def _inexact(x: Tensor) -> Tensor:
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
    """The product, which is 1 of nothing. Integers and bools are multiplied as int64."""
    return reduce(_prod, accumulated(input, dtype), dim, keepdim)


def _prod_gradient(grad: Tensor, x: Tensor, x_layout: Layout, dims: Shape) -> Tensor:
    """The product of all the others, without the division that would fail at a zero."""
    row, dim = (x, dims[0]) if len(dims) == 1 else (x.flatten(), 0)
    others = _product_before(row, dim) * _product_before(row.flip(dim), dim).flip(dim)
    return kept(grad, x_layout, dims) * others.reshape(x.shape).conj()


def _product_before(x: Tensor, dim: int) -> Tensor:
    before = x.new_ones(x.shape)
    if length := builtins.max(x.shape[dim] - 1, 0):
        before.narrow(dim, 1, length).copy_(x.narrow(dim, 0, length).cumprod(dim))
    return before


@primitive(Kind.REDUCES, x=_prod_gradient)
def _prod(x: Array, *, dims: Shape) -> Array:
    return x.prod(dims)


@op(method=True, out=True)
def var(
    input: Tensor,
    dim: bool | Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """`Σ |x - mean|² / (n - correction)`, which is real. `correction` is 1 by default."""
    return _spread(_var, input, dim, unbiased, keepdim, correction)


@op(method=True, out=True)
def std(
    input: Tensor,
    dim: bool | Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return _spread(_std, input, dim, unbiased, keepdim, correction)


def _spread(
    measure: Primitive,
    input: Tensor,
    dim: bool | Ints | None,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> Tensor:
    if isinstance(dim, bool):  # the old spelling `x.var(False)`
        dim, unbiased = None, dim
    if correction is None:
        correction = float(unbiased is not False)
    elif unbiased is not None:
        raise TypeError("takes unbiased or correction, not both")
    freedom = builtins.max(count(input.shape, reduced_dims(dim, input)) - correction, 0.0)
    if not freedom and input.numel():
        warn(f"a variance with correction={correction:g} has no degrees of freedom left")
    return reduce(measure, _inexact(input), dim, keepdim, input.dtype.to_real(), freedom=freedom)


def _var_gradient(grad: Tensor, x: Tensor, dims: Shape, freedom: float) -> Tensor:
    deviation = x - x.mean(dims, keepdim=True)
    if not freedom:  # the variance is 0/0 or 1/0
        return (deviation * math.inf).abs().to(x.dtype)
    return kept(grad, x._layout, dims) * deviation * (2 / freedom)


def _std_gradient(grad: Tensor, x: Tensor, result: Tensor, dims: Shape, freedom: float) -> Tensor:
    return _var_gradient((grad / (2 * result)).where(result != 0, 0), x, dims, freedom)


@primitive(Kind.REDUCES, x=_var_gradient)
def _var(x: Array, *, dims: Shape, freedom: float) -> Array:
    return (np.abs(x - _average(x, dims)) ** 2).sum(dims) / np.float64(freedom)


@primitive(Kind.REDUCES, x=_std_gradient)
def _std(x: Array, *, dims: Shape, freedom: float) -> Array:
    return np.sqrt(_var.body(x, dims=dims, freedom=freedom))


@op(method=True, out=True, aliases=["special.logsumexp"])
def logsumexp(input: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    """`log Σ exp(x)`, without overflow. It is -inf of nothing. Integers become floats."""
    return reduce(_logsumexp, as_floating(input), dim, keepdim)


def _logsumexp_gradient(grad: Tensor, x: Tensor, result: Tensor, dims: Shape) -> Tensor:
    return kept(grad, x._layout, dims) * (x - kept(result, x._layout, dims)).exp().conj()


@primitive(Kind.REDUCES, x=_logsumexp_gradient)
def _logsumexp(x: Array, *, dims: Shape) -> Array:
    peak = x.real.max(dims, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)  # inf - inf would be NaN
    return peak + np.log(np.exp(x - peak).sum(dims, keepdims=True))


@op(method=True, out=Out.EXACT)
def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether some element is nonzero. uint8 stays uint8, and `dim=()` reduces nothing."""
    return _truth(_any, input, dim, keepdim)


@primitive(Kind.MOVES)
def _any(x: Array, *, dims: Shape) -> Array:
    return np.asarray(x.any(dims))


@op(method=True, out=Out.EXACT)
def all(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether every element is nonzero. uint8 stays uint8, and `dim=()` reduces nothing."""
    return _truth(_all, input, dim, keepdim)


@primitive(Kind.MOVES)
def _all(x: Array, *, dims: Shape) -> Array:
    return np.asarray(x.all(dims))


def _truth(test: Primitive, input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    if dim is not None and not as_tuple(dim):
        truth = input.to(dtypes.bool, copy=True)
    else:
        truth = reduce(test, input.bool(), dim, keepdim)
    return truth.to(dtypes.uint8) if input.dtype is dtypes.uint8 else truth


@op(method=True)
def count_nonzero(input: Tensor, dim: Ints | None = None) -> Tensor:
    """How many elements are not 0. NaN is not."""
    return input.bool().sum(dim)
