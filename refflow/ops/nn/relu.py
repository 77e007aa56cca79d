"""ReLU and the other piecewise linear activation functions."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.random import Generator
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.storage import Array
from refflow.ops.nn.activations import apply_to_floats
from refflow.ops.rules.operands import (
    FLOATS,
    INTEGERS,
    REALS,
    checked_constant,
    constant,
    require,
    same_dtype,
    widened,
)
from refflow.ops.rules.result_meta import elementwise, pointwise_result
from refflow.ops.shape.views import piecewise_linear


@op(method=True, inplace=True, aliases=["relu_", "nn.functional.relu_"])
def relu(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Applies the rectified linear unit `max(input, 0)`.

    NaN stays NaN, and the gradient at 0 is 0.

    >>> refflow.tensor([-1.0, 0.0, 2.0]).relu()
    tensor([0., 0., 2.])
    """
    if input.dtype is dtypes.bool:
        raise RuntimeError("input must be a number, not bool")
    require(input.dtype, REALS)
    return _relu(elementwise(input, out=out), input)


@decomposition(pointwise_result)
def _relu_backward(grad: Tensor, result: Tensor) -> Tensor:
    return grad.where(~(result <= 0), 0)


@primitive(
    Rounding.SELECTION, piecewise_linear=True, x=lambda grad, result: _relu_backward(grad, result)
)
def _relu(x: Array) -> Array:
    return np.maximum(x, 0)


@op("nn.functional.relu")
def functional_relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Applies the rectified linear unit `max(input, 0)`, optionally in place."""
    return input.relu_() if inplace else input.relu()


def _leaky(x: Tensor, slope: Number, inplace: bool = False) -> Tensor:
    require(x.dtype, FLOATS)
    factor = constant(slope, dtypes.accumulator(x.dtype))
    return _leaky_relu.into(x if inplace else elementwise(x), x, factor)


@decomposition(pointwise_result)
def _leaky_relu_backward(grad: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    return grad.where(x > 0, (grad * slope).to(grad.dtype))


@decomposition(
    pointwise_result,
    elementwise=True,
    piecewise_linear=True,
    x=lambda grad, x, slope: _leaky_relu_backward(grad, x, slope),
    slope=lambda grad, x: (grad * x).where(~(x > 0), 0),
)
def _leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    x, slope = piecewise_linear(x), piecewise_linear(slope)
    return (x * slope.where(~(x > 0), 1)).to(x.dtype)


@op("nn.functional.")
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Computes `x` above 0, and otherwise `negative_slope · x`.

    >>> F.leaky_relu(refflow.tensor([-2.0, 3.0]), 0.1)
    tensor([-0.2000,  3.0000])
    """
    return _leaky(input, negative_slope, inplace)


@op("nn.functional.", mutates=True)
def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Computes `leaky_relu` in place."""
    return _leaky(input, negative_slope, inplace=True)


@op(method=True, aliases=["nn.functional.prelu"])
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Applies `leaky_relu` with learnt slopes: a single one, or one per channel along dim 1."""
    same_dtype(input=input, weight=weight)
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(
            f"weight must be one number or a vector of one for each of {channels} channels, "
            f"but has shape {tuple(weight.shape)}"
        )
    require(input.dtype, FLOATS)
    slopes = weight.reshape([weight.numel() if dim == 1 else 1 for dim in range(input.ndim)])
    result: Tensor = _leaky_relu(input, slopes)
    return result


@op()
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Applies `leaky_relu` with slopes from [lower, upper) in training, else their mean."""
    if lower > upper:
        raise RuntimeError(f"lower ({lower}) must not exceed upper ({upper})")
    if not training:
        return _leaky(input.contiguous(), (lower + upper) / 2)
    require(input.dtype, FLOATS)
    leaks = input <= 0  # Only these elements consume a random number.
    draws = input.new_empty(0 if input.is_meta else int(leaks.sum()), dtype=dtypes.float64)
    slopes = input.new_ones(input.shape)
    slopes[leaks] = draws.uniform_(lower, upper, generator=generator).to(input.dtype)
    return slopes * piecewise_linear(input)


@op(aliases=["nn.functional.rrelu_"])
def rrelu_(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Computes `rrelu` in place."""
    return rrelu(input, lower, upper, training, generator)


@op("nn.functional.rrelu")
def functional_rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Computes `rrelu`, optionally in place."""
    return (rrelu_ if inplace else rrelu)(input, lower, upper, training)


def _between(x: Tensor, low: Number, high: Number, inplace: bool) -> Tensor:
    if x.dtype is dtypes.bool:
        raise RuntimeError("input must be a number, not bool")
    require(x.dtype, REALS)
    if not x.is_floating_point():
        low, high = int(low.real), int(high.real)
        if not x.dtype.is_signed and min(low, high) < 0:
            raise RuntimeError(f"the limits {low} and {high} do not fit {x.dtype.name}")
    limits = checked_constant(low, x.dtype, "min_val"), checked_constant(high, x.dtype, "max_val")
    return _hardtanh.into(x if inplace else elementwise(x), x, *limits)


@decomposition(pointwise_result)
def _hardtanh_backward(grad: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return grad.where(~((x <= low) | (x >= high)), 0)


@decomposition(
    pointwise_result,
    elementwise=True,
    piecewise_linear=True,
    x=lambda grad, x, low, high: _hardtanh_backward(grad, x, low, high),
)
def _hardtanh(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    is_cut = (x <= low) | (x >= high)  # Unlike in `clamp`, an element at a limit has no gradient.
    return x.detach().clamp(low, high).where(is_cut, piecewise_linear(x))


@op("nn.functional.")
def hardtanh(
    input: Tensor, min_val: Number = -1.0, max_val: Number = 1.0, inplace: bool = False
) -> Tensor:
    """Clamps to [min_val, max_val].

    Unlike `clamp`, it keeps the dtype, and the gradient at a limit is 0.
    """
    if min_val.real > max_val.real:
        raise ValueError(f"min_val ({min_val}) must not exceed max_val ({max_val})")
    return _between(input, min_val, max_val, inplace)


@op("nn.functional.", mutates=True)
def hardtanh_(input: Tensor, min_val: Number = -1.0, max_val: Number = 1.0) -> Tensor:
    """Computes `hardtanh` in place."""
    return _between(input, min_val, max_val, inplace=True)


@op("nn.functional.")
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Computes `min(max(x, 0), 6)`."""
    return hardtanh(input, 0, 6, inplace)


@op("nn.functional.")
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Computes `(x + 3) / 6`, clamped to [0, 1]."""
    return apply_to_floats(_hardsigmoid, input, inplace)


@decomposition(pointwise_result)
def _hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad / 6).where((x > -3) & (x < 3), 0)


@primitive(Rounding.POINTWISE, x=lambda grad, x: _hardsigmoid_backward(grad, x))
def _hardsigmoid(x: Array) -> Array:
    return np.clip((x + 3) / 6, 0, 1)


@op("nn.functional.")
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Computes `x · hardsigmoid(x)`."""
    return apply_to_floats(_hardswish, input, inplace)


@decomposition(pointwise_result)
def _hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad * (x / 3 + 0.5)).where(x < 3, grad).where(~(x <= -3), 0)


@primitive(Rounding.POINTWISE, x=lambda grad, x: _hardswish_backward(grad, x))
def _hardswish(x: Array) -> Array:
    return x * np.clip((x + 3) / 6, 0, 1)


@op(method=True, out=Out.EXACT, aliases=["nn.functional.hardshrink"])
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zeroes the elements from `-lambd` to `lambd`, and keeps the others."""
    require(input.dtype, FLOATS)
    return _hardshrink.into(elementwise(input), input, constant(lambd, input.dtype))


@decomposition(pointwise_result)
def _shrink_backward(grad: Tensor, x: Tensor, width: Tensor) -> Tensor:
    return grad.where(~(x.abs() <= width), 0)


@decomposition(
    pointwise_result,
    piecewise_linear=True,
    x=lambda grad, x, width: _shrink_backward(grad, x, width),
)
def _hardshrink(x: Tensor, width: Tensor) -> Tensor:
    return piecewise_linear(x).where(~(x.abs() <= width), 0)


@op("nn.functional.", out=Out.EXACT)
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Moves each element by `lambd` towards 0, but not past it."""
    require(input.dtype, FLOATS)
    largest = dtypes.finfo(input.dtype).max
    if not 0 <= lambd <= largest:
        raise RuntimeError(
            f"the threshold lambda (`lambd`) must be from 0 to {largest}, not {lambd}"
        )
    return _softshrink.into(elementwise(input), input, constant(lambd, input.dtype))


@decomposition(
    pointwise_result,
    piecewise_linear=True,
    x=lambda grad, x, width: _shrink_backward(grad, x, width),
)
def _softshrink(x: Tensor, width: Tensor) -> Tensor:
    moved = piecewise_linear(x) - x.detach().clamp(-width, width)
    return moved.where(~(x.abs() <= width), 0)


@op(out=True)
def threshold(input: Tensor, threshold: Number, value: Number) -> Tensor:
    """Replaces the elements that are at most `threshold` with `value`. The dtype is kept."""
    require(input.dtype, INTEGERS + FLOATS)
    limit = checked_constant(threshold, dtypes.accumulator(input.dtype), "threshold")
    return _threshold.into(elementwise(input), input, limit, checked_constant(value, input.dtype))


@decomposition(
    pointwise_result,
    piecewise_linear=True,
    x=lambda grad, x, limit: grad.where(~(widened(x) <= limit), 0),
)
def _threshold(x: Tensor, limit: Tensor, value: Tensor) -> Tensor:
    return value.where(widened(x) <= limit, piecewise_linear(x))


_threshold_op = threshold  # A parameter of the same name hides the op below.


@op(aliases=["nn.functional.threshold_"])
def threshold_(input: Tensor, threshold: Number, value: Number) -> Tensor:
    """Computes `threshold` in place."""
    return _threshold_op(input, threshold, value)


@op("nn.functional.threshold")
def functional_threshold(
    input: Tensor, threshold: Number, value: Number, inplace: bool = False
) -> Tensor:
    """Computes `threshold`, optionally in place."""
    return (threshold_ if inplace else _threshold_op)(input, threshold, value)
