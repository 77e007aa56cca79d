"""Elementwise comparisons and tests, whose results are bools.

Operands are promoted first, so a float32 tensor is compared with 0.1 rounded to float32.
"""

from __future__ import annotations

import math

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Primitive, Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.storage import Array
from refflow.ops.creation.factories import ones_like, zeros_like
from refflow.ops.rules.operands import (
    REALS,
    as_floating,
    promoted,
    require,
    require_real,
    same_dtype,
)
from refflow.ops.rules.result_meta import common_device, elementwise


def _compare(relation: Primitive, input: Tensor, other: Tensor | Number) -> Tensor:
    x, y = promoted(input, other)
    if relation not in (_eq, _ne):
        require(x.dtype, REALS)
    return relation(elementwise(x, y, dtype=dtypes.bool), x, y)


@op(method=True, inplace=True, out=True, operator="eq")
def eq(input: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `input == other` elementwise. NaN is not equal to anything, not even itself.

    >>> refflow.tensor([1, 2]) == 2
    tensor([False,  True])
    """
    return _compare(_eq, input, other)


@primitive(Rounding.DECISION)
def _eq(x: Array, y: Array) -> Array:
    return x == y


@op(method=True, inplace=True, out=True, operator="ne", aliases=["not_equal"])
def ne(input: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `input != other` elementwise. NaN differs from everything, even itself.

    >>> refflow.tensor([1, 2]) != 2
    tensor([ True, False])
    """
    return _compare(_ne, input, other)


@primitive(Rounding.DECISION)
def _ne(x: Array, y: Array) -> Array:
    return x != y


@op(method=True, inplace=True, out=True, operator="lt", aliases=["less"])
def lt(input: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `input < other` elementwise.

    >>> refflow.tensor([1, 2]) < 2
    tensor([ True, False])
    """
    return _compare(_lt, input, other)


@primitive(Rounding.DECISION)
def _lt(x: Array, y: Array) -> Array:
    return x < y


@op(method=True, inplace=True, out=True, operator="le", aliases=["less_equal"])
def le(input: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `input <= other` elementwise."""
    return _compare(_le, input, other)


@primitive(Rounding.DECISION)
def _le(x: Array, y: Array) -> Array:
    return x <= y


@op(method=True, inplace=True, out=True, operator="gt", aliases=["greater"])
def gt(input: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `input > other` elementwise.

    >>> refflow.tensor([1, 2]) > 1
    tensor([False,  True])
    """
    return _compare(_gt, input, other)


@primitive(Rounding.DECISION)
def _gt(x: Array, y: Array) -> Array:
    return x > y


@op(method=True, inplace=True, out=True, operator="ge", aliases=["greater_equal"])
def ge(input: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `input >= other` elementwise."""
    return _compare(_ge, input, other)


@primitive(Rounding.DECISION)
def _ge(x: Array, y: Array) -> Array:
    return x >= y


@op(method=True)
def isnan(input: Tensor) -> Tensor:
    """Returns whether each element, or either part of a complex one, is NaN.

    >>> refflow.tensor([1.0, float("nan")]).isnan()
    tensor([False,  True])
    """
    return input != input


@op(method=True)
def isinf(input: Tensor) -> Tensor:
    """Returns whether each element, or either part of a complex one, is infinite."""
    if input.is_complex():
        return input.real.isinf() | input.imag.isinf()
    if not input.is_floating_point():
        return zeros_like(input, dtype=dtypes.bool)
    return _isinf.into(elementwise(input, dtype=dtypes.bool), input)


@decomposition(lambda x: elementwise(x, dtype=dtypes.bool), elementwise=True, x=lambda: None)
def _isinf(x: Tensor) -> Tensor:
    return (x == math.inf) | (x == -math.inf)


@op(method=True, out=Out.EXACT)
def isposinf(input: Tensor) -> Tensor:
    """Returns whether each element is +inf."""
    return input == math.inf if input.is_floating_point() else require_real(input).isinf()


@op(method=True, out=Out.EXACT)
def isneginf(input: Tensor) -> Tensor:
    """Returns whether each element is -inf."""
    return input == -math.inf if input.is_floating_point() else require_real(input).isinf()


@op(method=True)
def isreal(input: Tensor) -> Tensor:
    """Returns whether each imaginary part is 0.

    In a real tensor every element is real, even NaN.
    """
    return input.imag == 0 if input.is_complex() else ones_like(input, dtype=dtypes.bool)


@op(method=True)
def isfinite(input: Tensor) -> Tensor:
    """Returns whether each element is neither infinite nor NaN.

    >>> refflow.tensor([1.0, float("inf")]).isfinite()
    tensor([ True, False])
    """
    if input.is_complex():
        return input.real.isfinite() & input.imag.isfinite()
    if not input.is_floating_point():
        return ones_like(input, dtype=dtypes.bool)
    return _isfinite.into(elementwise(input, dtype=dtypes.bool), input)


@decomposition(lambda x: elementwise(x, dtype=dtypes.bool), elementwise=True, x=lambda: None)
def _isfinite(x: Tensor) -> Tensor:
    return ~(x.isinf() | x.isnan())


@op(method=True)
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Returns whether `|input - other| <= atol + rtol * |other|`.

    An infinity is close only to itself.
    """
    same_dtype(input=input, other=other)
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"rtol and atol must not be negative, but are {rtol} and {atol}")
    distance = (as_floating(input) - as_floating(other)).abs()
    is_near = distance.isfinite() & (distance <= atol + (rtol * other).abs())
    is_close = (input == other) | is_near
    return is_close | (input.isnan() & other.isnan()) if equal_nan else is_close


@op(method=True)
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Returns whether `isclose` is true for every element.

    >>> refflow.allclose(refflow.tensor([1.0]), refflow.tensor([1.000001]))
    True
    """
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@op(method=True)
def equal(input: Tensor, other: Tensor) -> bool:
    """Returns whether two tensors have the same shape and equal elements.

    Their dtypes may differ.

    >>> refflow.equal(refflow.tensor([1, 2]), refflow.tensor([1.0, 2.0]))
    True
    """
    return input.shape == other.shape and bool(_all_equal(input, other))


@decomposition(lambda x, y: dense((), dtypes.bool, common_device([x, y])), gradients=lambda: ())
def _all_equal(x: Tensor, y: Tensor) -> Tensor:
    """A kernel can stop at the first difference."""
    return (x == y).all()
