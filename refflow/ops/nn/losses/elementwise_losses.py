"""Losses that compare each element with its target. `classification.py` explains `reduction`."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.messages import warn
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.nn.activations import logsigmoid
from refflow.ops.nn.losses.classification import reduced, reduction_named
from refflow.ops.rules.operands import FLOATS, constant, promoted, require, same_dtype
from refflow.ops.rules.result_meta import dense_like, elementwise, pointwise_result
from refflow.ops.rules.transforms import all_between, any_true


def _warn_of_broadcast(name: str, input: Tensor, target: Tensor) -> None:
    """Warns of unequal shapes: `(n, 1)` and `(n,)` would compare every prediction with every
    target.
    """
    if input.shape != target.shape:
        warn(
            f"{name}(): the target size {tuple(target.shape)} is not the input size "
            f"{tuple(input.shape)}, and broadcasting them probably gives a wrong loss"
        )


def _weighted(losses: Tensor, weight: Tensor | None, reduction: str, input: Tensor) -> Tensor:
    """Weights and reduces the losses. With weights, "mean" divides by their sum."""
    if weight is None:
        return reduced(losses, reduction)
    if weight.shape != input.shape:
        raise ValueError(f"weight must have shape {tuple(input.shape)}, not {tuple(weight.shape)}")
    return reduced(losses * weight, reduction, weight.sum())


@op("nn.functional.", in_float32=True, rows=0)
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Computes the squared error `(input - target)²`.

    With `weight`, each error is scaled, and "mean" divides by the sum of the weights.

    >>> F.mse_loss(refflow.tensor([1.0, 5.0]), refflow.tensor([1.0, 2.0]))
    tensor(4.5000)
    """
    _warn_of_broadcast("mse_loss", input, target)
    x, y = promoted(input, target, accept=FLOATS)
    losses = _squared_error(x, y)
    return _weighted(losses, weight, reduction_named(reduction, size_average, reduce), input)


@decomposition(pointwise_result)
def _squared_error_backward(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return 2 * (x - y) * grad


@decomposition(
    pointwise_result,
    x=lambda grad, x, y: _squared_error_backward(grad, x, y),
    y=lambda grad, x, y: _squared_error_backward(grad, y, x),
)
def _squared_error(x: Tensor, y: Tensor) -> Tensor:
    return (x - y) ** 2


@op("nn.functional.", in_float32=True, rows=0)
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Computes the absolute error `|input - target|`, weighted as in `mse_loss`.

    >>> F.l1_loss(refflow.tensor([1.0, 5.0]), refflow.tensor([1.0, 2.0]))
    tensor(1.5000)
    """
    _warn_of_broadcast("l1_loss", input, target)
    losses = (input - target).abs()
    return _weighted(losses, weight, reduction_named(reduction, size_average, reduce), input)


def _rounded_distance(input: Tensor, target: Tensor, width: float) -> Tensor:
    """Computes `|input - target| - width / 2`, or a parabola for distances below `width`."""
    x, y = promoted(input, target, accept=FLOATS)
    if not width:
        return (x - y).abs()
    return _smooth_l1.into(elementwise(x, y), x, y, constant(width, x.dtype))


@decomposition(pointwise_result)
def _smooth_l1_backward(grad: Tensor, x: Tensor, y: Tensor, width: Tensor) -> Tensor:
    return grad * (x - y).sign().where((x - y).abs() >= width, (x - y) / width)


@decomposition(
    pointwise_result,
    x=lambda grad, x, y, width: _smooth_l1_backward(grad, x, y, width),
    y=lambda grad, x, y, width: _smooth_l1_backward(grad, y, x, width),
)
def _smooth_l1(x: Tensor, y: Tensor, width: Tensor) -> Tensor:
    distance = (x - y).abs()
    is_far = distance >= width
    # Otherwise an infinite distance would get a NaN gradient.
    near = (x - y).masked_fill(is_far, 0)
    return (distance - width / 2).where(is_far, near**2 / (2 * width))


@op("nn.functional.", in_float32=True, rows=0)
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """Computes `d² / (2·beta)` for an absolute error `d` below `beta`, else `d - beta / 2`."""
    if beta < 0:
        raise RuntimeError(f"beta must not be negative, but is {beta}")
    _warn_of_broadcast("smooth_l1_loss", input, target)
    losses = _rounded_distance(input, target, beta)
    return reduced(losses, reduction_named(reduction, size_average, reduce))


@op("nn.functional.", in_float32=True, rows=0)
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Computes `d² / 2` for an absolute error `d` below `delta`, else `delta · (d - delta / 2)`.

    "mean" divides by the number of elements, even with `weight`.
    """
    if delta <= 0:
        raise RuntimeError(f"delta must be positive, not {delta}")
    _warn_of_broadcast("huber_loss", input, target)
    losses = _rounded_distance(input, target, delta)
    losses = _weighted(losses if delta == 1 else delta * losses, weight, "none", input)
    return reduced(losses, reduction_named(reduction))


def _check_same_shape(input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ValueError(f"target must have shape {tuple(input.shape)}, not {tuple(target.shape)}")


# These keep the loss and the gradient of a confident, wrong prediction finite.
_LOWEST_LOG, _LEAST_VARIANCE = -100, 1e-12


@op("nn.functional.", in_float32=True, rows=0)
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes `-target · log(input) - (1 - target) · log(1 - input)`.

    Each logarithm is clamped to at least -100.
    """
    _check_same_shape(input, target)
    same_dtype(input=input, target=target)
    require(input.dtype, FLOATS)
    for name, x in (("input", input), ("target", target)):
        if not all_between(x, 0, 1):
            raise RuntimeError(f"all elements of {name} must be between 0 and 1")
    losses = _binary_cross_entropy(elementwise(input, target), input, target)
    losses = losses if weight is None else losses * weight.expand(losses.shape)
    return reduced(losses, reduction_named(reduction, size_average, reduce))


@decomposition(pointwise_result)
def _binary_cross_entropy_backward(grad: Tensor, p: Tensor, y: Tensor, least: Tensor) -> Tensor:
    return grad * (p - y) / (p * (1 - p)).clamp(min=least)


@primitive(
    Rounding.POINTWISE,
    p=lambda grad, p, y: _binary_cross_entropy_backward(
        grad, p, y, constant(_LEAST_VARIANCE, p.dtype)
    ),
    y=lambda grad, p: grad * ((-p).log1p() - p.log()),
)
def _binary_cross_entropy(p: Array, y: Array) -> Array:
    return -y * np.maximum(np.log(p), _LOWEST_LOG) - (1 - y) * np.maximum(np.log1p(-p), _LOWEST_LOG)


@op("nn.functional.", in_float32=True, rows=0)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Computes `binary_cross_entropy` of `sigmoid(input)`. `pos_weight` scales its first term.

    >>> F.binary_cross_entropy_with_logits(refflow.tensor([0.0]), refflow.tensor([1.0]))
    tensor(0.6931)
    """
    _check_same_shape(input, target)
    require(target.dtype, FLOATS, "target")
    positive = target if pos_weight is None else target * pos_weight.expand(target.shape)
    require(input.dtype, FLOATS)
    losses = _logistic_loss(*promoted(input, positive, target))
    losses = losses if weight is None else losses * weight.expand(losses.shape)
    return reduced(losses.to(target.dtype), reduction_named(reduction, size_average, reduce))


@decomposition(pointwise_result)
def _logistic_slope(x: Tensor, positive: Tensor, target: Tensor) -> Tensor:
    return (1 - target) * x.sigmoid() - positive * (-x).sigmoid()


@decomposition(
    lambda x, positive, target: elementwise(positive, x, target),
    x=lambda grad, x, positive, target: grad * _logistic_slope(x, positive, target),
    positive=lambda grad, x: -grad * logsigmoid(x),
    target=lambda grad, x: grad * logsigmoid(-x),
)
def _logistic_loss(x: Tensor, positive: Tensor, target: Tensor) -> Tensor:
    return -positive * logsigmoid(x) - (1 - target) * logsigmoid(-x)


@op("nn.functional.", in_float32=True, rows=0)
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes `log(1 + exp(-target · input))`, for targets of 1 and -1."""
    losses = -logsigmoid(input * target.expand(input.shape).to(input.dtype))
    return reduced(losses, reduction_named(reduction, size_average, reduce))


@op("nn.functional.", in_float32=True, rows=0)
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """Computes the Kullback-Leibler divergence `target · (log(target) - input)`.

    `input` holds log-probabilities. The reduction "batchmean" divides the sum by the batch size.
    """
    if not (input.is_floating_point() and target.is_floating_point()):
        raise RuntimeError(f"needs floats, not {input.dtype.name} and {target.dtype.name}")
    losses = (
        target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    )
    if reduction == "mean" and size_average is reduce is None:
        warn("kl_div(): 'mean' divides by the number of elements; the divergence is 'batchmean'")
    if reduction == "batchmean" and size_average is reduce is None:
        return reduced(losses, "mean", len(input) if input.ndim else 1)
    return reduced(losses, reduction_named(reduction, size_average, reduce))


@op("nn.functional.", in_float32=True, rows=0)
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes `rate - target · log(rate)`, where `input` is the rate or its logarithm.

    `full` adds Stirling's approximation of `log(target!)` where the target is above 1.
    """
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        count = target.where(target > 1, 1)
        stirling = count * count.log() - count + (2 * math.pi * count).log() / 2
        losses = losses + stirling.where(target > 1, 0)
    return reduced(losses, reduction_named(reduction, size_average, reduce))


@op("nn.functional.", in_float32=True, rows=0)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Computes `(log(var) + (input - target)² / var) / 2`, plus `log(2π) / 2` if `full`.

    `var` is clamped to at least `eps`, which does not affect its gradient. It may lack the last dim
    of `input`, or have size 1 in one dim.
    """
    variance = var if isinstance(var, Tensor) else input.new_full(input.shape, var)
    if variance.shape == input.shape[:-1] and input.ndim:
        variance = variance.unsqueeze(-1)
    differing = [n for n, wanted in zip(variance.shape, input.shape, strict=False) if n != wanted]
    if variance.ndim != input.ndim or differing not in ([], [1]):
        raise ValueError(
            f"var of shape {tuple(variance.shape)} does not match {tuple(input.shape)}"
        )
    if any_true(variance < 0):
        raise ValueError("var has a negative entry")
    variance = _at_least(dense_like(variance), variance, constant(eps, variance.dtype))
    losses = (variance.log() + (input - target) ** 2 / variance) / 2
    return reduced(
        losses + math.log(2 * math.pi) / 2 if full else losses,
        reduction_named(reduction),
    )


@primitive(Rounding.SELECTION, x=lambda grad: grad)
def _at_least(x: Array, least: Array) -> Array:
    return np.maximum(x, least)
