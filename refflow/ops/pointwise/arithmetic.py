"""Addition, subtraction, multiplication, negation, absolute values and signs."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Category, Number
from refflow.core.tensor.promotion import dtype_of_number, result_type
from refflow.core.tensor.storage import Array
from refflow.ops.pointwise.division import flat_gradient
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    REALS,
    checked_constant,
    promoted,
    require,
    scaling_operands,
)
from refflow.ops.rules.result_meta import elementwise, pointwise_result


@op(method=True, inplace=True, out=True, operator="add")
def add(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """Adds elementwise: `input + alpha * other`.

    The operands are broadcast and promoted to a common dtype. For bools, addition is "or".

    >>> refflow.tensor([1, 2]) + refflow.tensor([[10], [20]])
    tensor([[11, 12],
            [21, 22]])
    """
    x, y = promoted(input, other)
    if type(alpha) is not int:
        _check_alpha(alpha, x.dtype)
    if alpha == 1:
        return _add(elementwise(x, y, out=out), x, y)
    return _add_scaled(elementwise(x, y, out=out), x, y, checked_constant(alpha, x.dtype, "alpha"))


@primitive(Rounding.POINTWISE, linear_in=[("x", "y")], x=lambda grad: grad, y=lambda grad: grad)
def _add(x: Array, y: Array) -> Array:
    return x + y


@primitive(Rounding.POINTWISE, x=lambda grad: grad, y=lambda grad, alpha: grad * alpha.conj())
def _add_scaled(x: Array, y: Array, alpha: Array) -> Array:
    return x + alpha * y


def _check_alpha(alpha: Number, dtype: dtypes.dtype) -> None:
    kind = dtype_of_number(alpha).category
    is_misplaced_bool = kind is Category.BOOL and dtype is not dtypes.bool
    if is_misplaced_bool or kind > max(dtype.category, Category.INTEGER):
        raise RuntimeError(f"alpha {alpha!r} cannot be used with operands of dtype {dtype.name}")


@op(method=True, inplace=True, out=True, operator="sub", aliases=["subtract"])
def sub(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """Subtracts elementwise: `input - alpha * other`. Neither operand may be bool.

    >>> refflow.sub(refflow.tensor([5, 7]), refflow.tensor([1, 2]), alpha=2)
    tensor([3, 3])
    """
    if _is_bool(input) or _is_bool(other):
        raise NotImplementedError("bools cannot be subtracted; use `^` or `~`")
    x, y = promoted(input, other)
    if type(alpha) is not int:
        _check_alpha(alpha, x.dtype)
    if alpha == 1:
        return _sub(elementwise(x, y, out=out), x, y)
    return _add_scaled(elementwise(x, y, out=out), x, y, checked_constant(-alpha, x.dtype, "alpha"))


def _is_bool(operand: Tensor | Number) -> bool:
    return operand.dtype is dtypes.bool if isinstance(operand, Tensor) else type(operand) is bool


@primitive(Rounding.POINTWISE, linear_in=[("x", "y")], x=lambda grad: grad, y=lambda grad: -grad)
def _sub(x: Array, y: Array) -> Array:
    return x - y


@op()
def rsub(input: Tensor, other: Tensor | Number, alpha: Number = 1) -> Tensor:
    """Subtracts with the operands reversed: `other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@op(method=True, inplace=True, out=True, operator="mul", aliases=["multiply"])
def mul(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Multiplies elementwise: `input * other`. For bools, multiplication is "and".

    >>> refflow.tensor([1, 2, 3]) * 0.5
    tensor([0.5000, 1.0000, 1.5000])
    """
    dtype = result_type(input, other)
    x, y = scaling_operands(input, other, dtype)
    return _mul(elementwise(x, y, dtype=dtype, out=out), x, y)


@primitive(
    Rounding.POINTWISE,
    linear_in=["x", "y"],
    x=lambda grad, y: grad * y.conj(),
    y=lambda grad, x: grad * x.conj(),
)
def _mul(x: Array, y: Array) -> Array:
    return x * y


@op(
    method=True,
    inplace=True,
    out=Out.EXACT,
    operator="neg",
    aliases=["neg_", "negative", "negative_"],
)
def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Negates each element. Integers wrap around, and bools raise an error.

    >>> -refflow.tensor([1, -2])
    tensor([-1,  2])
    """
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    return _neg(elementwise(input, out=out), input)


@primitive(Rounding.POINTWISE, linear_in=["x"], x=lambda grad: -grad)
def _neg(x: Array) -> Array:
    return -x


@op(method=True, operator="pos")
def positive(input: Tensor) -> Tensor:
    """Returns `input` itself, as `+input` does. Bools raise an error."""
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    return input


@op(method=True, out=Out.EXACT, operator="abs", aliases=["absolute"])
def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the absolute value, which is real for complex input. The gradient at 0 is 0.

    >>> refflow.tensor([-1.5, 2.0]).abs()
    tensor([1.5000, 2.0000])
    """
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    return _abs(elementwise(input, dtype=input.dtype.to_real(), out=out), input)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * x.sgn())
def _abs(x: Array) -> Array:
    return np.abs(x)


@op(method=True, aliases=["absolute_"])
def abs_(input: Tensor) -> Tensor:
    """Computes `abs` in place. Complex input raises an error, because its result would be real."""
    if input.is_complex():
        raise RuntimeError(f"in-place abs is not supported for {input.dtype.name}")
    return abs(input)


@op(method=True, inplace=True, out=Out.EXACT)
def sign(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns -1, 0 or 1 according to the sign of each element. The sign of NaN is 0.

    >>> refflow.tensor([-3.0, 0.0, 2.0]).sign()
    tensor([-1.,  0.,  1.])
    """
    require(input.dtype, REALS)
    return _sign(elementwise(input, out=out), input)


@primitive(Rounding.DECISION, x=flat_gradient)
def _sign(x: Array) -> Array:
    return np.where(x < 0, -1, x > 0)


@op(method=True, inplace=True, out=Out.EXACT)
def sgn(input: Tensor) -> Tensor:
    """Extends `sign` to complex numbers as `z / |z|`. The result at 0 is 0."""
    if not input.is_complex():
        return input.sign()
    direction: Tensor = _sgn(input)
    return direction


def _sgn_gradient(grad: Tensor, x: Tensor, result: Tensor) -> Tensor:
    """Keeps the part of the gradient that turns `x`, since its length does not matter."""
    turning = (grad - result * result * grad.conj()) / (2 * x.abs().where(x != 0, 1))
    return turning.where(x != 0, 0)


@decomposition(pointwise_result, x=_sgn_gradient)
def _sgn(x: Tensor) -> Tensor:
    return (x / x.abs().where(x != 0, 1)).where(x != 0, 0)
