"""Arithmetic on three operands: `addcmul`, `addcdiv` and linear interpolation."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.promotion import result_type
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    checked_constant,
    promoted,
    require,
    same_dtype,
)
from refflow.ops.rules.result_meta import elementwise, pointwise_result


def _factor(value: Number, x: Tensor) -> Tensor:
    return checked_constant(value, dtypes.accumulator(x.dtype))


def _times(factor: Tensor, y: Tensor) -> Tensor:
    """Multiplies in the factor's dtype, so that a 16-bit result is rounded only once."""
    return factor * y.to(factor.dtype)


@op(method=True, inplace=True, out=True)
def addcmul(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1, out: Tensor | None = None
) -> Tensor:
    """Computes `input + value * tensor1 * tensor2`."""
    x, y, z = promoted(input, tensor1, tensor2, accept=INTEGERS + FLOATS + COMPLEX)
    return _addcmul.into(elementwise(x, y, z, out=out), x, y, z, _factor(value, x))


@decomposition(
    pointwise_result,
    elementwise=True,
    x=lambda grad: grad,
    y=lambda grad, z, value: grad * _times(value, z).conj(),
    z=lambda grad, y, value: grad * _times(value, y).conj(),
)
def _addcmul(x: Tensor, y: Tensor, z: Tensor, value: Tensor) -> Tensor:
    return (x.to(value.dtype) + _times(value, y) * z).to(x.dtype)


@op(method=True, inplace=True, out=True)
def addcdiv(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1, out: Tensor | None = None
) -> Tensor:
    """Computes `input + value * tensor1 / tensor2`. The last two must not both be integers."""
    if not (tensor1.dtype.is_inexact or tensor2.dtype.is_inexact):
        raise RuntimeError(
            f"tensor1 ({tensor1.dtype.name}) and tensor2 ({tensor2.dtype.name}) would need an "
            "integer division; cast one of them"
        )
    x, y, z = promoted(input, tensor1, tensor2)
    return _addcdiv.into(elementwise(x, y, z, out=out), x, y, z, _factor(value, x))


@decomposition(
    pointwise_result,
    elementwise=True,
    x=lambda grad: grad,
    y=lambda grad, z, value: grad.to(value.dtype) / z.conj() * value.conj(),
    z=lambda grad, y, z, value: -grad * (_times(value, y) / z / z).conj(),
)
def _addcdiv(x: Tensor, y: Tensor, z: Tensor, value: Tensor) -> Tensor:
    return (x.to(value.dtype) + _times(value, y) / z).to(x.dtype)


@op(method=True, inplace=True, out=Out.EXACT)
def lerp(
    input: Tensor, end: Tensor, weight: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """Interpolates linearly: `input + weight * (end - input)`.

    A weight of 1 gives exactly `end`.

    >>> refflow.tensor([0.0, 10.0]).lerp(refflow.tensor([4.0, 20.0]), 0.25)
    tensor([ 1.0000, 12.5000])
    """
    # A 0-d weight is promoted, so it may have another dtype.
    weights = weight if isinstance(weight, Tensor) and weight.ndim else None
    same_dtype(input=input, end=end, weight=weights)
    dtype = result_type(input, end, weight) if isinstance(weight, Tensor) else input.dtype
    require(dtype, FLOATS + COMPLEX)
    x, y = input.to(dtype), end.to(dtype)
    w = (
        weight.to(dtype)
        if isinstance(weight, Tensor)
        else checked_constant(weight, dtypes.accumulator(dtype), "weight")
    )
    return _lerp(elementwise(x, y, w, out=out), x, y, w)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, weight: grad * (1 - weight).conj(),
    y=lambda grad, weight: grad * weight.conj(),
    weight=lambda grad, x, y: grad * (y - x).conj(),
)
def _lerp(x: Array, y: Array, weight: Array) -> Array:
    return np.where(np.abs(weight) < 0.5, x + weight * (y - x), y - (1 - weight) * (y - x))
