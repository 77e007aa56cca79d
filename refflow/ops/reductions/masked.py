"""Reductions over the elements where `mask` is true. The mask broadcasts to the input.

The other elements are replaced with the reduction's identity. If none is selected in a row, the
result is therefore that identity, or NaN for a mean.
"""

from __future__ import annotations

import math

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.ops.linalg.vector_norms import vector_norm
from refflow.ops.reductions.sums import as_sum_dtype
from refflow.ops.rules.dims import as_tuple, reduced_dims
from refflow.ops.rules.operands import REALS, as_floating, constant, dtype_extremes, require


def _full_mask(input: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return input.new_ones((), dtype=dtypes.bool).expand(input.shape)
    if mask.ndim > input.ndim:
        raise IndexError(f"mask of shape {tuple(mask.shape)} has more dims than input")
    return mask.bool().expand(input.shape)


def _fill_unselected(
    input: Tensor,
    mask: Tensor | None,
    identity: Number,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    x = input.to(dtype or input.dtype)
    return x if mask is None else x.where(_full_mask(input, mask), constant(identity, x.dtype))


def _lowest(x: Tensor) -> Number:
    require(x.dtype, REALS)
    return dtype_extremes(x.dtype)[0]


def _highest(x: Tensor) -> Number:
    require(x.dtype, REALS)
    return dtype_extremes(x.dtype)[1]


@op("masked.")
def sum(
    input: Tensor,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Adds up the selected elements."""
    return _fill_unselected(input, mask, 0).sum(dim, bool(keepdim), dtype=dtype)


@op("masked.")
def prod(
    input: Tensor,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Multiplies the selected elements."""
    x = as_sum_dtype(_fill_unselected(input, mask, 1), dtype)
    for each in reversed(reduced_dims(dim, x) if x.ndim or dim is None else as_tuple(dim)):
        x = x.prod(each, bool(keepdim), dtype=x.dtype)
    return x


@op("masked.")
def amax(
    input: Tensor,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns the largest selected element."""
    return (
        _fill_unselected(input, mask, _lowest(input))
        .amax(dim, bool(keepdim))
        .to(dtype or input.dtype)
    )


@op("masked.")
def amin(
    input: Tensor,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns the smallest selected element."""
    return (
        _fill_unselected(input, mask, _highest(input))
        .amin(dim, bool(keepdim))
        .to(dtype or input.dtype)
    )


@op("masked.")
def argmax(
    input: Tensor,
    dim: int | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns the index of the largest selected element, by default in the input's dtype."""
    return (
        _fill_unselected(input, mask, _lowest(input))
        .argmax(dim, bool(keepdim))
        .to(dtype or input.dtype)
    )


@op("masked.")
def argmin(
    input: Tensor,
    dim: int | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns the index of the smallest selected element, by default in the input's dtype."""
    return (
        _fill_unselected(input, mask, _highest(input))
        .argmin(dim, bool(keepdim))
        .to(dtype or input.dtype)
    )


@op("masked.", in_float32=True)
def mean(
    input: Tensor,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns the mean of the selected elements."""
    if not (dtype or input.dtype).is_inexact:
        raise ValueError(f"needs a floating or complex dtype, not {(dtype or input.dtype).name}")
    total = sum(input, dim, keepdim=keepdim, dtype=dtype, mask=mask)
    return total / _full_mask(input, mask).sum(dim, bool(keepdim))


@op("masked.")
def logsumexp(
    input: Tensor,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes `logsumexp` of the selected elements."""
    lowest = -math.inf if input.dtype.is_inexact else _lowest(input)
    x = _fill_unselected(input, mask, lowest)
    return x.logsumexp(reduced_dims(dim, input), bool(keepdim)).to(dtype or input.dtype)


@op("masked.")
def median(
    input: Tensor,
    dim: int = -1,
    *,
    keepdim: bool = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns the median of the selected elements.

    For integers, every row must select at least one.
    """
    x = input.to(dtype or input.dtype)
    with_gaps = _fill_unselected(x if x.is_floating_point() else x.double(), mask, math.nan)
    middle: Tensor = with_gaps.nanmedian(dim, keepdim).values
    if not x.is_floating_point() and middle.isnan().any():
        raise ValueError(f"a row selects no element, and {x.dtype.name} cannot hold NaN")
    return middle.to(x.dtype)


@op("masked.", in_float32=True)
def var(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes the variance of the selected elements. Integers become floats."""
    if correction is None:
        correction = float(unbiased is not False)
    x = as_floating(input.to(dtype or input.dtype))
    deviations = _fill_unselected(x - mean(x, dim, keepdim=True, mask=mask), mask, 0)
    squares = (deviations * deviations.conj()).sum(dim, bool(keepdim))
    n = _full_mask(x, mask).sum(dim, bool(keepdim)).to(x.dtype.to_real())
    return squares / (n - correction).clamp(min=0)


@op("masked.", in_float32=True)
def std(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns the square root of `var`."""
    return var(
        input,
        dim,
        unbiased,
        correction=correction,
        keepdim=keepdim,
        dtype=dtype,
        mask=mask,
    ).sqrt()


@op("masked.")
def norm(
    input: Tensor,
    ord: float | None = 2.0,
    dim: Ints | None = None,
    *,
    keepdim: bool | None = False,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes `linalg.vector_norm` of the selected elements."""
    order = 2.0 if ord is None else ord
    x = _fill_unselected(input, mask, math.inf if order < 0 else 0)
    return vector_norm(x, order, reduced_dims(dim, x), bool(keepdim), dtype=dtype)


@op("masked.", in_float32=True)
def normalize(
    input: Tensor,
    ord: float,
    dim: int,
    *,
    eps: float = 1e-12,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Divides the selected elements by their norm, or by `eps` if that is larger.

    The other elements become 0.
    """
    length = norm(input, ord, dim, keepdim=True, dtype=dtype, mask=mask)
    return _fill_unselected(input, mask, 0) / length.clamp(min=eps)


@op("masked.")
def cumsum(
    input: Tensor,
    dim: int,
    *,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes `cumsum` of the selected elements, by default in the dtype of the input."""
    return _fill_unselected(input, mask, 0).cumsum(dim, dtype=dtype or input.dtype)


@op("masked.")
def cumprod(
    input: Tensor,
    dim: int,
    *,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes `cumprod` of the selected elements, by default in the dtype of the input."""
    return _fill_unselected(input, mask, 1).cumprod(dim, dtype=dtype or input.dtype)


@op("masked.")
def softmax(
    input: Tensor,
    dim: int,
    *,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes `softmax` among the selected elements. The others are 0."""
    return _fill_unselected(input, mask, _lowest(input)).softmax(dim, dtype)


@op("masked.")
def log_softmax(
    input: Tensor,
    dim: int,
    *,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes `log_softmax` among the selected elements. The others are -inf."""
    return _fill_unselected(input, mask, _lowest(input)).log_softmax(dim, dtype)


@op("masked.")
def softmin(
    input: Tensor,
    dim: int,
    *,
    dtype: dtypes.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes `softmax` of the negated input."""
    return (-_fill_unselected(input, mask, _highest(input))).softmax(dim, dtype)


@op("masked.")
def logaddexp(
    input: Tensor,
    other: Tensor,
    *,
    dtype: dtypes.dtype | None = None,
    input_mask: Tensor | None = None,
    other_mask: Tensor | None = None,
) -> Tensor:
    """Computes `logaddexp` of two tensors, each with a mask of its own."""
    x, y = (
        _fill_unselected(input, input_mask, -math.inf),
        _fill_unselected(other, other_mask, -math.inf),
    )
    return x.logaddexp(y).to(dtype or input.dtype)
