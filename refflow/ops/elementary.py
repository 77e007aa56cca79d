"""Roots, exponentials, logarithms and trigonometry. Integers and bools become floats.

For complex inputs a gradient is `grad` times the conjugate of the derivative.
"""

from __future__ import annotations

import math

import numpy as np

from refflow.core.op import op
from refflow.core.primitive import Kind, fused, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.deferred import scipy
from refflow.ops.rules.layouts import elementwise, pointwise_result
from refflow.ops.rules.operands import as_floating


@op(method=True, inplace=True, out=True, aliases=["reciprocal_"])
def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / input`."""
    x = as_floating(input)
    return _reciprocal(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, result: -grad * (result * result).conj())
def _reciprocal(x: Array) -> Array:
    return 1 / x


@op(method=True, inplace=True, out=True, aliases=["sqrt_"])
def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The square root: NaN below 0."""
    x = as_floating(input)
    return _sqrt(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, result: grad / (2 * result.conj()))
def _sqrt(x: Array) -> Array:
    return np.sqrt(x)


@op(method=True, inplace=True, out=True, aliases=["rsqrt_"])
def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / sqrt(input)`."""
    x = as_floating(input)
    return _rsqrt(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, result: -0.5 * grad * (result**3).conj())
def _rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


@op(method=True, inplace=True, out=True, aliases=["exp_"])
def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`e ** input`."""
    x = as_floating(input)
    return _exp(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, result: grad * result.conj())
def _exp(x: Array) -> Array:
    return np.exp(x)


@op(method=True, inplace=True, out=True, aliases=["expm1_", "special.expm1"])
def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(input) - 1`, without the cancellation near 0."""
    x = as_floating(input)
    return _expm1(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, result: grad * (result + 1).conj())
def _expm1(x: Array) -> Array:
    return np.expm1(x)


@op(method=True, inplace=True, out=True, aliases=["log_"])
def log(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The natural logarithm: -inf at 0, NaN below."""
    x = as_floating(input)
    return _log(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad / x.conj())
def _log(x: Array) -> Array:
    return np.log(x)


@op(method=True, inplace=True, out=True, aliases=["log2_"])
def log2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 2."""
    x = as_floating(input)
    return _log2(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad / (x.conj() * math.log(2)))
def _log2(x: Array) -> Array:
    return np.log2(x)


@op(method=True, inplace=True, out=True, aliases=["log1p_", "special.log1p"])
def log1p(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log(1 + input)`, without the rounding of that sum near 0."""
    x = as_floating(input)
    return _log1p(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad / (x + 1).conj())
def _log1p(x: Array) -> Array:
    # For complex numbers NumPy does add the 1, and loses the digits.
    return scipy.special.log1p(x) if x.dtype.kind == "c" else np.log1p(x)


@op(method=True, inplace=True, out=True, aliases=["sin_"])
def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sine of an angle in radians."""
    x = as_floating(input)
    return _sin(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad * x.cos().conj())
def _sin(x: Array) -> Array:
    return np.sin(x)


@op(method=True, inplace=True, out=True, aliases=["cos_"])
def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The cosine of an angle in radians."""
    x = as_floating(input)
    return _cos(elementwise(x, out=out), x)


@primitive(Kind.POINTWISE, x=lambda grad, x: -grad * x.sin().conj())
def _cos(x: Array) -> Array:
    return np.cos(x)


@op(method=True, inplace=True, out=True, aliases=["tanh_", "nn.functional.tanh"])
def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent."""
    x = as_floating(input)
    return _tanh(elementwise(x, out=out), x)


@fused(pointwise_result)
def _tanh_backward(grad: Tensor, result: Tensor) -> Tensor:
    return grad * (1 - result * result).conj()


@primitive(Kind.POINTWISE, x=lambda grad, result: _tanh_backward(grad, result))
def _tanh(x: Array) -> Array:
    return np.tanh(x)


@op(
    method=True,
    inplace=True,
    out=True,
    aliases=["sigmoid_", "special.expit", "nn.functional.sigmoid"],
)
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    x = as_floating(input)
    return _sigmoid(elementwise(x, out=out), x)


@fused(pointwise_result)
def _sigmoid_backward(grad: Tensor, result: Tensor) -> Tensor:
    return grad * (result * (1 - result)).conj()


@primitive(Kind.POINTWISE, x=lambda grad, result: _sigmoid_backward(grad, result))
def _sigmoid(x: Array) -> Array:
    return logistic(x)


def logistic(x: Array) -> Array:
    """Two forms of one function, so that neither tail overflows."""
    return np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))
