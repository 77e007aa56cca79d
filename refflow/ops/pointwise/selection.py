"""Pointwise ops whose result is one of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.promotion import result_type
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import broadcast_shapes
from refflow.ops.rules.operands import (
    REALS,
    checked_constant,
    constant,
    dtype_extremes,
    promoted,
    require,
    require_mask,
    same_dtype,
    to_dtype,
)
from refflow.ops.rules.result_meta import (
    contiguous_like,
    destination,
    elementwise,
    pointwise_result,
)


@op(out=Out.EXACT)
def where(
    condition: Tensor,
    input: Tensor | Number | None = None,
    other: Tensor | Number | None = None,
    *,
    out: Tensor | None = None,
) -> Any:
    """Selects `input` where `condition` is true, and `other` elsewhere.

    With `condition` alone, it returns the indices of the true elements, one tensor for each dim.

    >>> x = refflow.tensor([-1.0, 2.0])
    >>> refflow.where(x > 0, x, 0.0)
    tensor([0., 2.])
    """
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if input is None or other is None:
        raise TypeError("needs both input and other, or neither")
    if condition.dtype not in (dtypes.bool, dtypes.uint8):
        raise RuntimeError(f"condition must be a bool tensor, not {condition.dtype.name}")
    dtype = result_type(input, other)
    x = to_dtype(input, dtype) if isinstance(input, Tensor) else checked_constant(input, dtype)
    y = to_dtype(other, dtype) if isinstance(other, Tensor) else checked_constant(other, dtype)
    result = elementwise(condition, x, y, dtype=dtype, out=out)
    return _where(result, to_dtype(condition, dtypes.bool), x, y)


@primitive(
    Rounding.SELECTION,
    x=lambda grad, condition: where(condition, grad, 0),
    y=lambda grad, condition: where(condition, 0, grad),
)
def _where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@op("Tensor.where")
def where_method(self: Tensor, condition: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `where(condition, self, other)`."""
    chosen: Tensor = where(condition, self, other)
    return chosen


@op(method=True, inplace=True)
def masked_fill(
    input: Tensor, mask: Tensor, value: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """Replaces the elements where `mask` is true with `value`.

    The result is contiguous, and has the dtype of `input`.

    >>> refflow.tensor([1, 2, 3]).masked_fill(refflow.tensor([True, False, True]), 0)
    tensor([0, 2, 0])
    """
    require_mask(mask)
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"value must be a number or 0-d, not of shape {tuple(value.shape)}")
    filler = (
        value.to(input.dtype) if isinstance(value, Tensor) else checked_constant(value, input.dtype)
    )
    result = contiguous_like(input, broadcast_shapes(input.shape, mask.shape))
    return _where(destination(result, out, any_strides=True), mask, filler, input)


def _gradient_with_ties(grad: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return (grad / 2).where(ties, grad).where(~loses, 0)


@op(method=True, out=True)
def maximum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns the larger operand elementwise, or NaN if either is NaN.

    A tie splits the gradient evenly.

    >>> refflow.maximum(refflow.tensor([1, 5]), refflow.tensor([3, 2]))
    tensor([3, 5])
    """
    x, y = _promoted_reals(input, other)
    return _maximum(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.SELECTION,
    x=lambda grad, x, y: _gradient_with_ties(grad, x < y, x == y),
    y=lambda grad, x, y: _gradient_with_ties(grad, y < x, x == y),
)
def _maximum(x: Array, y: Array) -> Array:
    return np.maximum(x, y)


@op(method=True, out=True)
def minimum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns the smaller operand elementwise, or NaN if either is NaN.

    A tie splits the gradient evenly.

    >>> refflow.minimum(refflow.tensor([1, 5]), refflow.tensor([3, 2]))
    tensor([1, 2])
    """
    x, y = _promoted_reals(input, other)
    return _minimum(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.SELECTION,
    x=lambda grad, x, y: _gradient_with_ties(grad, x > y, x == y),
    y=lambda grad, x, y: _gradient_with_ties(grad, y > x, x == y),
)
def _minimum(x: Array, y: Array) -> Array:
    return np.minimum(x, y)


@op(method=True, out=True)
def fmax(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns the larger operand elementwise, and NaN only if both are NaN.

    In a tie `input` gets the whole gradient.
    """
    x, y = _promoted_reals(input, other)
    return _fmax.into(elementwise(x, y, out=out), x, y)


@decomposition(
    pointwise_result,
    elementwise=True,
    x=lambda grad, x, y: where((x >= y) | y.isnan(), grad, 0),
    y=lambda grad, x, y: where((x >= y) | y.isnan(), 0, grad),
)
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return _where(elementwise(x, y), (x >= y) | y.isnan(), x, y)


@op(method=True, out=True)
def fmin(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns the smaller operand elementwise, and NaN only if both are NaN.

    In a tie `input` gets the whole gradient.
    """
    x, y = _promoted_reals(input, other)
    return _fmin.into(elementwise(x, y, out=out), x, y)


@decomposition(
    pointwise_result,
    elementwise=True,
    x=lambda grad, x, y: where((x <= y) | y.isnan(), grad, 0),
    y=lambda grad, x, y: where((x <= y) | y.isnan(), 0, grad),
)
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return _where(elementwise(x, y), (x <= y) | y.isnan(), x, y)


def _promoted_reals(input: Tensor, other: Tensor) -> Sequence[Tensor]:
    if input.is_complex() or other.is_complex():
        raise RuntimeError("complex numbers have no order")
    return promoted(input, other)


@op(method=True, inplace=True, out=True, aliases=["clamp_", "clip", "clip_"])
def clamp(
    input: Tensor,
    min: Tensor | Number | None = None,
    max: Tensor | Number | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Limits each element to a range: `minimum(maximum(input, min), max)`.

    An element that equals a limit keeps its gradient.

    >>> refflow.tensor([-2, 0, 5]).clamp(min=-1, max=3)
    tensor([-1,  0,  3])
    """
    return _clamped(input, min, max, out)


def _clamped(
    input: Tensor, min: Tensor | Number | None, max: Tensor | Number | None, out: Tensor | None
) -> Tensor:
    given = [limit for limit in (min, max) if limit is not None]
    if not given:
        raise RuntimeError("at least one of min and max must be given")
    dtype = result_type(input, *given)
    require(dtype, REALS)
    x = to_dtype(input, dtype)
    limits = [
        v.to(dtype) if isinstance(v, Tensor) else checked_constant(v, dtype, "limit") for v in given
    ]
    low = constant(dtype_extremes(dtype)[0], dtype) if min is None else limits[0]
    high = constant(dtype_extremes(dtype)[1], dtype) if max is None else limits[-1]
    shaped = [limit for limit in given if isinstance(limit, Tensor)]
    return _clamp(elementwise(x, *shaped, out=out), x, low, high)


@primitive(
    Rounding.SELECTION,
    x=lambda grad, x, low, high: grad.where((x >= low) & (x <= high), 0),
    low=lambda grad, x, low, high: grad.where((x < low) & (low < high), 0),
    high=lambda grad, x, low, high: grad.where((x > high) | (high < low), 0),
)
def _clamp(x: Array, low: Array, high: Array) -> Array:
    return np.minimum(np.maximum(x, low), high)


@op(method=True, inplace=True, out=True, aliases=["clamp_min_"])
def clamp_min(input: Tensor, min: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Raises the elements that are below `min` to `min`."""
    return _clamped(input, min, None, out)


@op(method=True, inplace=True, out=True, aliases=["clamp_max_"])
def clamp_max(input: Tensor, max: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Lowers the elements that are above `max` to `max`."""
    return _clamped(input, None, max, out)


@op(method=True, inplace=True, out=Out.EXACT)
def heaviside(input: Tensor, values: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the step function: 1 above 0, `values` at 0, and otherwise 0.

    The operands must have the same dtype, and there is no gradient.
    """
    same_dtype(input=input, values=values)
    x, y = _promoted_reals(input, values)
    return _heaviside(elementwise(x, y, out=out), x, y)


def _no_derivative() -> Tensor:
    raise RuntimeError("the derivative of heaviside is not implemented")


@primitive(Rounding.DECISION, x=_no_derivative, y=_no_derivative)
def _heaviside(x: Array, y: Array) -> Array:
    return np.where(x == 0, y, x > 0)
