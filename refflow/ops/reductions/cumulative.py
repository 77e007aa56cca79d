"""Cumulative sums, products, maxima and minima. Integers and bools accumulate as int64."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Primitive, Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.ops.reductions.extrema import ValuesAndIndices
from refflow.ops.reductions.sums import as_sum_dtype
from refflow.ops.rules.batching import ALONG_DIMS
from refflow.ops.rules.dims import at_least_1d, replace_dim, wrap_dim, wrap_dims
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, REALS, require
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.joining import cat


def _scan(scan: Primitive, input: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    x = as_sum_dtype(input, dtype)
    require(x.dtype, INTEGERS + FLOATS + COMPLEX)
    dims = wrap_dims(dim, x)
    return scan(contiguous_like(x, x.shape), x, dims=dims) if dims else x.clone()


@op(method=True, inplace=True, out=True)
def cumsum(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Computes the cumulative sum along `dim`: `y[i] = x[0] + ... + x[i]`.

    >>> refflow.tensor([1, 2, 3]).cumsum(0)
    tensor([1, 3, 6])
    """
    if dtype is None and input._desc.itemsize < 8 and not input.dtype.is_inexact and input.ndim:
        sums: Tensor = _integer_cumsum(input, dims=wrap_dims(dim, input))
        return sums
    return _scan(_cumsum, input, dim, dtype)


@decomposition(lambda x, dims: contiguous_like(x, x.shape, dtypes.int64), x=lambda: None)
def _integer_cumsum(x: Tensor, *, dims: Shape) -> Tensor:
    """Accumulates bools or narrow integers as int64. A kernel needs no wide copy of them."""
    return x.long().cumsum(*dims)


@primitive(Rounding.SUM, x=lambda grad, dims: grad.flip(dims).cumsum(*dims).flip(dims))
def _cumsum(x: Array, *, dims: Shape) -> Array:
    return x.cumsum(dims[0])


@op(method=True, inplace=True, out=True)
def cumprod(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Computes the cumulative product along `dim`: `y[i] = x[0] * ... * x[i]`.

    >>> refflow.tensor([2, 3, 4]).cumprod(0)
    tensor([ 2,  6, 24])
    """
    return _scan(_cumprod, input, dim, dtype)


@decomposition(lambda grad, x, result, dims: contiguous_like(x, x.shape))
def _cumprod_backward(grad: Tensor, x: Tensor, result: Tensor, *, dims: Shape) -> Tensor:
    """Computes the gradient without division, so that it is also right where `x` is 0.

    `x` and `result` are conjugated already. From the first zero on, an infinity or a NaN affects
    only the gradient of that zero.
    """
    (dim,), is_zero = dims, x == 0
    zeros = is_zero.cumsum(dim)
    is_reached, is_before_second = zeros > 0, zeros == 1
    is_special = is_reached & ~(grad.isfinite() & x.isfinite())
    tail = _discounted_tail(
        grad.masked_fill(is_special, 0), x.masked_fill(is_special, 0), dims=dims
    )
    gradient = _previous(result, dim, 1) * tail
    gradient = gradient.masked_fill(is_reached & gradient.isnan(), 0)
    is_first = is_zero & is_before_second
    terms = grad * x.masked_fill(is_first, 1).cumprod(dim)
    of_first = terms.where(is_before_second, 0).sum(dim, keepdim=True)
    return of_first.where(is_first & ~of_first.isfinite(), gradient)


@decomposition(lambda terms, factors, dims: contiguous_like(terms, terms.shape))
def _discounted_tail(terms: Tensor, factors: Tensor, *, dims: Shape) -> Tensor:
    """Solves `tail[i] = terms[i] + factors[i + 1] · tail[i + 1]` in log n steps.

    Each step doubles the number of terms in `tail`. `link[i]` is the product of the factors that
    lie between `tail[i]` and the terms that it adds next.
    """
    (dim,), reach = dims, 1
    tail, size = terms.clone(), terms.shape[dim]
    link = factors.narrow(dim, min(size, 1), max(size - 1, 0))
    while reach < size:
        # Only these tails have more terms. Padding the others with a link of 0 would turn an
        # infinity into NaN.
        count = size - reach
        longer = tail.narrow(dim, 0, count) + link * tail.narrow(dim, reach, count)
        tail = cat([longer, tail.narrow(dim, count, reach)], dim)
        if count > reach:
            link = link.narrow(dim, 0, count - reach) * link.narrow(dim, reach, count - reach)
        reach *= 2
    return tail


def _previous(x: Tensor, dim: int, first: float) -> Tensor:
    """Shifts `x` forward by one along `dim`, and puts `first` at the start."""
    start = x.new_full(replace_dim(x.shape, dim, 1), first)
    return cat([start, x], dim).narrow(dim, 0, x.shape[dim])


def _cumprod_gradient(grad: Tensor, x: Tensor, result: Tensor, dims: Shape) -> Any:
    return _cumprod_backward(grad, x.conj().resolve_conj(), result.conj().resolve_conj(), dims=dims)


@primitive(Rounding.REDUCTION, x=_cumprod_gradient)
def _cumprod(x: Array, *, dims: Shape) -> Array:
    return x.cumprod(dims[0])


@op(method=True, out=Out.EXACT)
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """Returns the running maximum along `dim`, and the last index at which it occurs.

    After a NaN the maximum is NaN.
    """
    return _running_extreme(input, dim, largest=True)


@op(method=True, out=Out.EXACT)
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """Returns the running minimum along `dim`, and the last index at which it occurs.

    After a NaN the minimum is NaN.
    """
    return _running_extreme(input, dim, largest=False)


def _running_extreme(x: Tensor, dim: int, largest: bool) -> ValuesAndIndices:
    require(x.dtype, REALS)
    dim = wrap_dim(dim, x)
    indices = _argcummax(
        contiguous_like(x, x.shape, dtypes.int64), at_least_1d(x), dim=dim, largest=largest
    )
    return ValuesAndIndices(x.gather(dim, indices), indices)


@primitive(Rounding.EXACT)
def _argcummax(x: Array, *, dim: int, largest: bool) -> Array:
    best = (np.maximum if largest else np.minimum).accumulate(x, dim)
    position = np.indices(x.shape, sparse=True)[dim]
    return np.maximum.accumulate(np.where((x == best) | (x != x), position, 0), dim)


@op(method=True, out=Out.EXACT)
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """Computes `log(cumsum(exp(input)))`, without overflow."""
    require(input.dtype, FLOATS + COMPLEX)
    return _scan(_logcumsumexp, input, dim, None)


def _logcumsumexp_gradient(grad: Tensor, x: Tensor, result: Tensor, dims: Shape) -> Tensor:
    """Computes `Σ grad[j] · exp(x[i] - result[j])` over `j >= i`, from factors of at most 1."""
    ratio = (_previous(result, dims[0], -math.inf) - result).exp()
    ratio = ratio.where(~result.isinf(), 0)
    tail: Tensor = _discounted_tail(grad, ratio.conj().resolve_conj(), dims=dims)
    return (x - result).exp().conj() * tail


@primitive(Rounding.REDUCTION, x=_logcumsumexp_gradient)
def _logcumsumexp(x: Array, *, dims: Shape) -> Array:
    """Scans in log n steps. Each step doubles the number of inputs that an element has summed."""
    total, reach = np.moveaxis(x, dims[0], 0).copy(), 1
    while reach < len(total):
        total[reach:] = _log_of_sum(total[:-reach], total[reach:])
        reach *= 2
    return np.moveaxis(total, 0, dims[0])


def _log_of_sum(a: Array, b: Array) -> Array:
    if a.dtype.kind != "c":
        return np.logaddexp(a, b)
    peak = np.maximum(a.real, b.real)

    def scaled(z: Array) -> Array:
        """Computes `exp(z - peak)`. An infinite term keeps its phase, and makes a finite one 0."""
        return np.asarray(np.exp(np.where(z.real == peak, 0, z.real - peak) + 1j * z.imag))

    total = np.log(scaled(a) + scaled(b))
    phase = np.where(peak == -math.inf, 0, total.imag)  # A sum of zeros has no phase.
    return np.asarray(np.where(np.isinf(peak), peak, peak + total.real) + 1j * phase)


ALONG_DIMS.update([_cumprod_backward, _discounted_tail])
