"""The exponential functions and the sigmoid."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import as_floating
from refflow.ops.rules.result_meta import elementwise, pointwise_result


@op(method=True, inplace=True, out=True, aliases=["exp_"])
def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the exponential `e ** input`. Integers become floats.

    >>> refflow.tensor([0.0, 1.0]).exp()
    tensor([1.0000, 2.7183])
    """
    x = as_floating(input)
    return _exp(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, result: grad * result.conj())
def _exp(x: Array) -> Array:
    return np.exp(x)


@op(method=True, inplace=True, out=True, aliases=["expm1_", "special.expm1"])
def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `exp(input) - 1`, and stays accurate near 0."""
    x = as_floating(input)
    return _expm1(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, result: grad * (result + 1).conj())
def _expm1(x: Array) -> Array:
    return np.expm1(x)


@op(
    method=True,
    inplace=True,
    out=True,
    aliases=["sigmoid_", "special.expit", "nn.functional.sigmoid"],
)
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the logistic function `1 / (1 + exp(-input))`.

    >>> refflow.tensor([-2.0, 0.0, 2.0]).sigmoid()
    tensor([0.1192, 0.5000, 0.8808])
    """
    x = as_floating(input)
    return _sigmoid(elementwise(x, out=out), x)


@decomposition(pointwise_result)
def _sigmoid_backward(grad: Tensor, result: Tensor) -> Tensor:
    return grad * (result * (1 - result)).conj()


@primitive(Rounding.POINTWISE, x=lambda grad, result: _sigmoid_backward(grad, result))
def _sigmoid(x: Array) -> Array:
    return logistic(x)


def logistic(x: Array) -> Array:
    """Computes the sigmoid with one formula for each sign, so that neither tail overflows."""
    return np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


@op(method=True, inplace=True, out=True, aliases=["exp2_", "special.exp2"])
def exp2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `2 ** input`."""
    x = as_floating(input)
    return _exp2(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, result: grad * result.conj() * math.log(2))
def _exp2(x: Array) -> Array:
    return np.exp2(x)
