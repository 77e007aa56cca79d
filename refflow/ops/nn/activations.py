"""The smooth activation functions, such as GELU, SiLU and ELU."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Primitive, Rounding, decomposition, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.pointwise.exponentials import logistic
from refflow.ops.rules.dims import wrap_dim
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, as_floating, require, widened
from refflow.ops.rules.result_meta import contiguous_like, elementwise, pointwise_result


def apply_to_floats(
    function: Primitive, input: Tensor, inplace: bool, **attributes: float
) -> Tensor:
    """Applies a pointwise primitive that accepts only floats."""
    require(input.dtype, FLOATS)
    return function(input if inplace else elementwise(input), input, **attributes)


@op("nn.functional.")
def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    """Applies the Gaussian error linear unit `x · Φ(x)`.

    Φ is the standard normal distribution function. With `approximate="tanh"` it is replaced with
    `(1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2`.

    >>> F.gelu(refflow.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.1587,  0.0000,  0.8413])
    """
    require(input.dtype, FLOATS)
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return (_gelu if approximate == "none" else _gelu_tanh)(elementwise(input), input)


@decomposition(pointwise_result)
def _gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    x = widened(x)
    density = (-x * x / 2).exp() / math.sqrt(2 * math.pi)
    return (grad * ((-x / math.sqrt(2)).erfc() / 2 + x * density)).to(grad.dtype)


@primitive(Rounding.POINTWISE, x=lambda grad, x: _gelu_backward(grad, x))
def _gelu(x: Array) -> Array:
    return x * scipy.special.ndtr(x)


# (1 + tanh(u)) / 2 equals sigmoid(2u), which stays accurate in the lower tail.
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@decomposition(pointwise_result)
def _gelu_tanh_backward(grad: Tensor, x: Tensor) -> Tensor:
    x = widened(x)
    inner = _GELU_SCALE * (x + _GELU_CUBIC * x**3)
    slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x**2)
    return (grad * inner.sigmoid() * (1 + x * (-inner).sigmoid() * slope)).to(grad.dtype)


@primitive(Rounding.POINTWISE, x=lambda grad, x: _gelu_tanh_backward(grad, x))
def _gelu_tanh(x: Array) -> Array:
    return x * logistic(_GELU_SCALE * (x + _GELU_CUBIC * x**3))


@op("nn.functional.", out=Out.EXACT)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Computes `log(1 + exp(beta · x)) / beta`, a smooth ReLU.

    Where `beta · x` exceeds `threshold`, the result is `x`.

    >>> F.softplus(refflow.tensor([0.0, 30.0]))
    tensor([ 0.6931, 30.0000])
    """
    return apply_to_floats(_softplus, input, False, beta=beta, threshold=threshold)


@decomposition(pointwise_result)
def _softplus_backward(grad: Tensor, x: Tensor, *, beta: float, threshold: float) -> Tensor:
    scaled = widened(x) * beta
    return grad.where(scaled > threshold, grad * scaled.sigmoid()).to(grad.dtype)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, x, beta, threshold: _softplus_backward(grad, x, beta=beta, threshold=threshold),
)
def _softplus(x: Array, *, beta: float, threshold: float) -> Array:
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


@op("nn.functional.", out=Out.EXACT)
def logsigmoid(input: Tensor) -> Tensor:
    """Computes `log(sigmoid(x))`, accurately in both tails. The result is contiguous."""
    require(input.dtype, FLOATS)
    return _logsigmoid(contiguous_like(input, input.shape), input)


@decomposition(pointwise_result)
def _logsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad * (-x).sigmoid()


@primitive(Rounding.POINTWISE, x=lambda grad, x: _logsigmoid_backward(grad, x))
def _logsigmoid(x: Array) -> Array:
    return -np.logaddexp(0, -x)


@op("nn.functional.")
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Applies the exponential linear unit: `x` above 0, and otherwise `alpha · (exp(x) - 1)`."""
    return apply_to_floats(_elu, input, inplace, alpha=alpha, scale=1.0, rate=1.0)


@op("nn.functional.")
def elu_(input: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    """Applies `elu` in place, and multiplies by `scale`. `input_scale` multiplies the exponent."""
    return apply_to_floats(_elu, input, False, alpha=alpha, scale=scale, rate=input_scale)


@decomposition(pointwise_result)
def _elu_backward(grad: Tensor, x: Tensor, *, alpha: float, scale: float, rate: float) -> Tensor:
    below = widened(x.where(x <= 0, 0))
    slope = (alpha * scale * rate * (rate * below).exp()).where(x <= 0, scale)
    return (grad * slope).to(grad.dtype)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, x, alpha, scale, rate: _elu_backward(
        grad, x, alpha=alpha, scale=scale, rate=rate
    ),
)
def _elu(x: Array, *, alpha: float, scale: float, rate: float) -> Array:
    return scale * np.where(x > 0, x, alpha * np.expm1(rate * x))


@op()
def celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """Computes `x` above 0, and otherwise `alpha · (exp(x / alpha) - 1)`.

    The derivative is continuous at 0.
    """
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha must not be 0")
    return apply_to_floats(_elu, input, False, alpha=alpha, scale=1.0, rate=1 / alpha)


@op(aliases=["nn.functional.celu_"])
def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """Computes `celu` in place."""
    return celu(input, alpha)


@op("nn.functional.celu")
def functional_celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Computes `celu`, optionally in place."""
    return (celu_ if inplace else celu)(input, alpha)


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@op()
def selu(input: Tensor) -> Tensor:
    """Applies `elu`, scaled so that a standard normal input keeps its mean and its variance."""
    return apply_to_floats(_elu, input, False, alpha=_SELU_ALPHA, scale=_SELU_SCALE, rate=1.0)


@op(aliases=["nn.functional.selu_"])
def selu_(input: Tensor) -> Tensor:
    """Computes `selu` in place."""
    return selu(input)


@op("nn.functional.selu")
def functional_selu(input: Tensor, inplace: bool = False) -> Tensor:
    """Computes `selu`, optionally in place."""
    return (selu_ if inplace else selu)(input)


@decomposition(pointwise_result)
def _gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    gate = widened(gate)
    return widened(grad) * x * (gate.sigmoid() * (-gate).sigmoid())


def _gated_backward(grad: Tensor, gate: Tensor) -> Tensor:
    passed: Tensor = _gated(grad, gate)
    return passed


@decomposition(
    pointwise_result,
    x=_gated_backward,
    gate=lambda grad, x, gate: _gate_backward(grad, x, gate),
)
def _gated(x: Tensor, gate: Tensor) -> Tensor:
    return (widened(x) * widened(gate).sigmoid()).to(x.dtype)


@op("nn.functional.")
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Applies the sigmoid linear unit `x · sigmoid(x)`, also known as swish.

    >>> F.silu(refflow.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.2689,  0.0000,  0.7311])
    """
    require(input.dtype, FLOATS + COMPLEX)
    return _silu.into(input if inplace else elementwise(input), input)


@decomposition(pointwise_result)
def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    x = widened(x)
    return (grad * (x.sigmoid() * (1 + x * (-x).sigmoid())).conj()).to(grad.dtype)


@decomposition(pointwise_result, elementwise=True, x=lambda grad, x: _silu_backward(grad, x))
def _silu(x: Tensor) -> Tensor:
    gated: Tensor = _gated(x, x)
    return gated


@op("nn.functional.")
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """Applies the gated linear unit `a · sigmoid(b)` to the two halves of `input` along `dim`."""
    if not input.ndim or input.shape[wrap_dim(dim, input)] % 2:
        raise RuntimeError(f"dim {dim} of shape {tuple(input.shape)} must have an even size")
    require(input.dtype, FLOATS)
    gated: Tensor = _gated(*input.chunk(2, dim))
    return gated


@op("nn.functional.")
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Computes `x · tanh(log(1 + exp(x)))`."""
    return apply_to_floats(_mish, input, inplace)


@decomposition(pointwise_result)
def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    x = widened(x)
    gate = softplus(x).tanh()
    return (grad * (gate + x * x.sigmoid() * (1 - gate * gate))).to(grad.dtype)


@primitive(Rounding.POINTWISE, x=lambda grad, x: _mish_backward(grad, x))
def _mish(x: Array) -> Array:
    return x * np.tanh(np.logaddexp(0, x))


@op("nn.functional.", in_float32=True, rows=0)
def softsign(input: Tensor) -> Tensor:
    """Computes `x / (1 + |x|)`. Integers become floats."""
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    x = as_floating(input)
    return x / (1 + x.abs())


@op("nn.functional.")
def tanhshrink(input: Tensor) -> Tensor:
    """Computes `x - tanh(x)`, and stays accurate near 0. Integers become floats."""
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    x = as_floating(input)
    return _tanhshrink(elementwise(x), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * x.tanh().square().conj())
def _tanhshrink(x: Array) -> Array:
    # Lambert's fraction: tanh(x) = x / (1 + tail), where tail = x² / (3 + x² / (5 + ...)).
    tail = np.zeros_like(x)
    for odd in range(21, 1, -2):
        tail = x * x / (odd + tail)
    return np.where(np.abs(x) < 1, x * tail / (1 + tail), x - np.tanh(x))
