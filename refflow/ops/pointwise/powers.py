"""Powers, roots and reciprocals."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.promotion import result_type
from refflow.core.tensor.storage import Array
from refflow.ops.pointwise.arithmetic import _mul
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    as_floating,
    checked_constant,
    promoted,
    require,
    to_dtype,
)
from refflow.ops.rules.result_meta import elementwise


@op(method=True, inplace=True, out=True, operator="pow")
def pow(input: Tensor | Number, exponent: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Raises `input` to the power `exponent`, elementwise.

    For integers, a negative exponent truncates the result if it is a tensor, and raises an error if
    it is a Python number. The number 0.5 selects `sqrt`, which differs from a power at -0 and -inf.

    >>> refflow.tensor([1, 2, 3]) ** 2
    tensor([1, 4, 9])
    """
    x, y = promoted(input, exponent)
    if isinstance(exponent, Tensor):
        require(x.dtype, INTEGERS + FLOATS + COMPLEX)
    elif not x.dtype.is_inexact:
        if exponent.real < 0:
            raise RuntimeError(f"integers cannot be raised to the negative power {exponent}")
        y = checked_constant(exponent, x.dtype, "exponent")
    elif exponent in (0.5, -0.5):
        return (_sqrt if exponent == 0.5 else _rsqrt)(elementwise(x, out=out), x)
    elif exponent == 2:
        return _mul(elementwise(x, out=out), x, x)
    return _pow(elementwise(x, y, out=out), x, y)


def _pow_gradient_of_base(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return (grad * (y * x ** (y - 1)).conj()).where(y != 0, 0)


def _pow_gradient_of_exponent(grad: Tensor, x: Tensor, y: Tensor, result: Tensor) -> Tensor:
    # 0 ** y stays 0 as y changes, although log(0) is -inf.
    is_flat = (x == 0) & (y.real >= 0) & (y == y.real)
    return grad * (result * x.log()).where(~is_flat, 0).conj()


@primitive(Rounding.POINTWISE, x=_pow_gradient_of_base, y=_pow_gradient_of_exponent)
def _pow(x: Array, y: Array) -> Array:
    if x.dtype.kind == "i":  # 1 / x ** n truncates to 0, unless x is 1 or -1.
        return np.where(y >= 0, x ** np.maximum(y, 0), (np.abs(x) == 1) * x ** (y & 1))
    return x**y


@op(method=True, out=True)
def float_power(input: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    """Computes `pow` in float64, or in complex128 if either operand is complex."""
    dtype = dtypes.complex128 if result_type(input, exponent).is_complex else dtypes.float64
    power = exponent.to(dtype) if isinstance(exponent, Tensor) else exponent
    return pow(to_dtype(input, dtype), power)


@op("Tensor.")
def float_power_(self: Tensor, exponent: Tensor | Number) -> Tensor:
    """Computes `float_power` in place. The tensor must already have the dtype of the result."""
    result = float_power(self, exponent)
    if result.dtype is not self.dtype:
        raise RuntimeError(f"the result is {result.dtype.name}, but self is {self.dtype.name}")
    return result


@op(method=True, inplace=True, out=True, aliases=["square_"])
def square(input: Tensor) -> Tensor:
    """Computes `input ** 2`. Bools become int64.

    >>> refflow.tensor([-2, 3]).square()
    tensor([4, 9])
    """
    return input**2


@op(method=True, inplace=True, out=True, aliases=["reciprocal_"])
def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `1 / input`.

    >>> refflow.tensor([2, 4, 0]).reciprocal()
    tensor([0.5000, 0.2500,    inf])
    """
    x = as_floating(input)
    return _reciprocal(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, result: -grad * (result * result).conj())
def _reciprocal(x: Array) -> Array:
    return 1 / x


@op(method=True, inplace=True, out=True, aliases=["sqrt_"])
def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the square root. It is NaN for a negative real number.

    >>> refflow.tensor([4.0, 0.0, -1.0]).sqrt()
    tensor([2., 0., nan])
    """
    x = as_floating(input)
    return _sqrt(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, result: grad / (2 * result.conj()))
def _sqrt(x: Array) -> Array:
    return np.sqrt(x)


@op(method=True, inplace=True, out=True, aliases=["rsqrt_"])
def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `1 / sqrt(input)`.

    >>> refflow.tensor([4.0, 0.25]).rsqrt()
    tensor([0.5000, 2.0000])
    """
    x = as_floating(input)
    return _rsqrt(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, result: -0.5 * grad * (result**3).conj())
def _rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)
