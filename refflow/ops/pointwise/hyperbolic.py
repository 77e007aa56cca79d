"""The hyperbolic functions and their inverses."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.pointwise.trigonometry import one_minus_square
from refflow.ops.rules.operands import as_floating
from refflow.ops.rules.result_meta import elementwise, pointwise_result


@op(method=True, inplace=True, out=True, aliases=["tanh_", "nn.functional.tanh"])
def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the hyperbolic tangent.

    >>> refflow.tensor([-1.0, 0.0, 1.0]).tanh()
    tensor([-0.7616,  0.0000,  0.7616])
    """
    x = as_floating(input)
    return _tanh(elementwise(x, out=out), x)


@decomposition(pointwise_result)
def _tanh_backward(grad: Tensor, result: Tensor) -> Tensor:
    return grad * (1 - result * result).conj()


@primitive(Rounding.POINTWISE, x=lambda grad, result: _tanh_backward(grad, result))
def _tanh(x: Array) -> Array:
    return np.tanh(x)


@op(method=True, inplace=True, out=True, aliases=["sinh_"])
def sinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the hyperbolic sine."""
    x = as_floating(input)
    return _sinh(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * x.cosh().conj())
def _sinh(x: Array) -> Array:
    return np.sinh(x)


@op(method=True, inplace=True, out=True, aliases=["cosh_"])
def cosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the hyperbolic cosine."""
    x = as_floating(input)
    return _cosh(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * x.sinh().conj())
def _cosh(x: Array) -> Array:
    return np.cosh(x)


@op(method=True, inplace=True, out=True, aliases=["asinh_", "arcsinh", "arcsinh_"])
def asinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the inverse hyperbolic sine."""
    x = as_floating(input)
    return _asinh(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * (1 + x * x).rsqrt().conj())
def _asinh(x: Array) -> Array:
    return np.arcsinh(x)


@op(method=True, inplace=True, out=True, aliases=["acosh_", "arccosh", "arccosh_"])
def acosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the non-negative inverse hyperbolic cosine. It is NaN for a real number below 1."""
    x = as_floating(input)
    return _acosh(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * ((x + 1).rsqrt() * (x - 1).rsqrt()).conj())
def _acosh(x: Array) -> Array:
    return np.arccosh(x)


@op(method=True, inplace=True, out=True, aliases=["atanh_", "arctanh", "arctanh_"])
def atanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the inverse hyperbolic tangent.

    It is infinite at ±1, and NaN for a real number outside [-1, 1].
    """
    x = as_floating(input)
    return _atanh(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad / one_minus_square(x).conj())
def _atanh(x: Array) -> Array:
    return np.arctanh(x)
