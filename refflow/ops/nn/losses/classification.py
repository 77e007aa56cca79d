"""Losses for classification, where each sample belongs to one of several classes.

For every loss, `reduction` is "mean", "sum", or "none" for the loss of each sample.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from refflow.core.dispatch.op import call_in_float32, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.creation.ranges import arange
from refflow.ops.indexing.primitives import index_read
from refflow.ops.linalg.matmul import rows
from refflow.ops.nn.linear import linear
from refflow.ops.reductions.sums import require_inexact
from refflow.ops.rules.kernels import has_kernel
from refflow.ops.rules.operands import FLOATS, require, same_dtype, to_dtype, widened
from refflow.ops.rules.result_meta import contiguous_like, dense_like
from refflow.ops.shape.views import piecewise_linear


def reduction_named(name: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    """Checks a reduction's name. The two deprecated flags override it when they are given."""
    if size_average is not None or reduce is not None:
        averages, reduces = (flag is None or bool(flag) for flag in (size_average, reduce))
        return "none" if not reduces else "mean" if averages else "sum"
    if name not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {name!r}")
    return name


def gradient_alone(x: Tensor) -> Tensor:
    """Returns zeros, through which a gradient reaches `x` unchanged."""
    return _gradient_alone(dense_like(x), x)


@primitive(Rounding.SELECTION, x=lambda grad: grad)
def _gradient_alone(x: Array) -> Array:
    return np.zeros_like(x)


def reduced(losses: Tensor, reduction: str, total_weight: Tensor | int | None = None) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if total_weight is not None:
        return losses.sum() / total_weight
    if not has_kernel(_mean_loss, losses):
        return losses.mean()
    mean: Tensor = _mean_loss(require_inexact(losses), dims=tuple(range(losses.ndim)))
    return mean


@decomposition(
    lambda losses, dims: contiguous_like(losses, ()),
    losses=lambda grad, losses_meta: (grad / losses_meta.numel).expand(losses_meta.shape),
)
def _mean_loss(losses: Tensor, *, dims: Shape) -> Tensor:
    """Averages over all `dims`. Unlike that of `mean`, its gradient is one number, expanded."""
    return losses.mean()


@op("nn.functional.")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes the negative log-likelihood `-weight[target] * input[target]`.

    `input` holds log-probabilities, with the classes in dim 1. Samples whose target is
    `ignore_index` are left out, and "mean" divides by the total weight of the others.

    >>> F.nll_loss(refflow.tensor([[-0.5, -2.0]]), refflow.tensor([1]))
    tensor(2.)
    """
    reduction = reduction_named(reduction, size_average, reduce)
    operands = _classes_last(input, weight), target, weight, ignore_index, reduction
    if has_kernel(_nll, input) and input.numel():  # A kernel widens only what it reads.
        return _class_loss(*operands)
    loss: Tensor = call_in_float32(_class_loss, operands, {})
    return loss


@op("nn.functional.")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Computes the cross entropy of logits: `nll_loss(log_softmax(input), target)`.

    A target with the shape of the input holds probabilities instead of classes. `label_smoothing`
    mixes that fraction of the uniform distribution into the target.

    >>> F.cross_entropy(refflow.zeros(1, 2), refflow.tensor([0]))  # log 2
    tensor(0.6931)
    """
    reduction = reduction_named(reduction, size_average, reduce)
    if label_smoothing > 1:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    is_plain = target.shape != input.shape and label_smoothing <= 0 and input.numel()
    # A kernel needs each sample's classes side by side, so an image's would be transposed first.
    is_in_planes = input.ndim > 2 and input.stride(1) != 1 and input.element_size() > 2
    if is_plain and not is_in_planes and has_kernel(_cross_entropy, input):
        logits = _classes_last(input, weight)
        return _class_loss(logits, target, weight, ignore_index, reduction, takes_logits=True)
    operands = input, target, weight, ignore_index, reduction, label_smoothing
    loss: Tensor = call_in_float32(_any_cross_entropy, operands, {})
    return loss


def _any_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    _classes_last(input, weight)
    logs = _classes_last(input.log_softmax(min(input.ndim - 1, 1)), None)
    if target.shape != input.shape and label_smoothing <= 0:
        return _class_loss(logs, target, weight, ignore_index, reduction)
    weighted = logs if weight is None else logs * weight
    if target.shape == input.shape:
        if not target.is_floating_point() or ignore_index >= 0:
            raise RuntimeError(
                "a target of probabilities must be floating and cannot have an ignore_index, "
                f"but got {target.dtype.name} and {ignore_index}"
            )
        losses = -(weighted * _classes_last(target, None)).sum(-1)
        total_weight: Tensor | int = losses.numel()
    else:
        losses = _class_loss(logs, target, weight, ignore_index, "none")
        total_weight = _sample_weights(target.long().flatten(), weight, ignore_index, logs.dtype)[
            2
        ].sum()
    if label_smoothing > 0:
        uniform = -weighted.mean(-1)
        if target.shape != input.shape:
            uniform = uniform.where(target.long().view(uniform.shape) != ignore_index, 0)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    return reduced(losses, reduction, total_weight)


@dataclass
class LinearCrossEntropyOptions:
    """PyTorch's options to save memory in `linear_cross_entropy`. refflow ignores them."""

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: dtypes.dtype | None = None

    def __getstate__(self) -> list[Any]:
        """Returns the values in order, as PyTorch pickles them. Release 0.1.0 pickled a dict."""
        return [getattr(self, name) for name in self.__match_args__]

    def __setstate__(self, state: list[Any] | dict[str, Any]) -> None:
        named = state if isinstance(state, dict) else zip(self.__match_args__, state, strict=True)
        vars(self).update(named)


@op("nn.functional.", in_float32=True)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """Computes `cross_entropy` of `linear(input, linear_weight, linear_bias)`.

    `linear_weight` is (classes, ..., features): any dims in between become dims of the logits.
    """
    if input.ndim not in (1, 2) or linear_weight.ndim < 2:
        raise RuntimeError(
            f"input must be 1D or 2D and linear_weight at least 2D, not {tuple(input.shape)} "
            f"and {tuple(linear_weight.shape)}"
        )
    if linear_bias is not None and linear_bias.shape != linear_weight.shape[:-1]:
        shapes = tuple(linear_weight.shape[:-1]), tuple(linear_bias.shape)
        raise RuntimeError("linear_bias must have shape {}, not {}".format(*shapes))
    if linear_weight.ndim > 2 and input.ndim == 1:
        raise RuntimeError(f"a linear_weight of {linear_weight.ndim} dims needs a batch as input")
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError("ignore_index needs a target of classes, not of probabilities")
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = linear(input, rows(linear_weight), bias).view(
        input.shape[:-1] + linear_weight.shape[:-1]
    )
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, weight, None, ignored, None, reduction, label_smoothing)


def _classes_last(input: Tensor, weight: Tensor | None) -> Tensor:
    if not input.ndim:
        raise ValueError("input needs a dim of classes, but is 0-d")
    require(input.dtype, FLOATS)
    scores = input.movedim(1, -1) if input.ndim > 2 else input
    if weight is not None and weight.shape != scores.shape[-1:]:
        raise RuntimeError(
            f"weight must have one element for each of {scores.shape[-1]} classes, "
            f"not shape {tuple(weight.shape)}"
        )
    return scores


def _class_loss(
    logs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    takes_logits: bool = False,
) -> Tensor:
    samples = logs._desc.shape[:-1]
    if target.shape != samples and (samples or target.shape != (1,)):
        error = ValueError if target.shape[:1] != samples[:1] else RuntimeError
        raise error(f"target must have shape {tuple(samples)}, not {tuple(target.shape)}")
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(f"target must hold int64 classes, not {target.dtype.name}")
    same_dtype(input=logs, weight=weight)
    classes = to_dtype(target if target.ndim == 1 else target.flatten(), dtypes.int64)
    operands = rows(logs), classes, None if weight is None else weight.detach()
    options = {"ignore_index": ignore_index, "reduction": reduction}
    loss: Tensor = (
        _cross_entropy(*operands, **options)[0] if takes_logits else _nll(*operands, **options)
    )
    # The view also hides the other results of `_cross_entropy` from hooks on the node of the loss.
    return loss.view(samples) if reduction == "none" else loss.view(()) if takes_logits else loss


def _sample_weights(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: dtypes.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns whether each sample counts, its class (0 if it is ignored), and its weight."""
    counts = target != ignore_index
    classes = target.where(counts, 0)
    if weight is None:
        return counts, classes, counts.to(dtype)
    return counts, classes, weight.index_select(0, classes).where(counts, 0)


@decomposition(
    lambda grad, target, weight, width, **_: contiguous_like(grad, (target.shape[0], width))
)
def _nll_backward(
    grad: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    width: int,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    counts, classes, shares = _sample_weights(target, weight, ignore_index, grad.dtype)
    slopes = -shares * (grad / shares.sum() if reduction == "mean" else grad)
    zeros = grad.new_zeros(target.shape[0], width)
    return zeros.scatter(1, classes.unsqueeze(1), slopes.where(counts, 0).unsqueeze(1))


@decomposition(
    lambda logs, target, weight, reduction, **_: contiguous_like(
        logs, target.shape if reduction == "none" else ()
    ),
    piecewise_linear=True,
    logs=lambda grad, target, weight, logs_meta, ignore_index, reduction: _nll_backward(
        grad,
        target,
        weight,
        width=logs_meta.shape[1],
        ignore_index=ignore_index,
        reduction=reduction,
    ),
)
def _nll(
    logs: Tensor, target: Tensor, weight: Tensor | None, *, ignore_index: int, reduction: str
) -> Tensor:
    """Computes the loss from a matrix of log-probabilities with one row per sample."""
    places = [arange(target.shape[0], device=logs.device), target.where(target != ignore_index, 0)]
    chosen = index_read(
        contiguous_like(logs, target.shape), piecewise_linear(logs), places, first=0, wraps=False
    )
    counts, _, shares = _sample_weights(target, weight, ignore_index, logs.dtype)
    return reduced((-chosen * shares).where(counts, 0), reduction, shares.sum())


@decomposition(lambda grad, logits, *_, **__: contiguous_like(logits, logits.shape))
def _cross_entropy_backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: list[Tensor],
    *,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    """Returns the gradient of the logits. Only a kernel uses the forward pass's `statistics`."""
    weight = None if weight is None else widened(weight)
    options = {"ignore_index": ignore_index, "reduction": reduction}
    of_logs: Tensor = _nll_backward(widened(grad), target, weight, width=logits.shape[1], **options)
    return of_logs - widened(logits).softmax(1) * of_logs.sum(1, keepdim=True)


def _cross_entropy_metas(
    logits: Tensor, target: Tensor, weight: Tensor | None, *, reduction: str, **_: object
) -> tuple[TensorMeta, ...]:
    wide = dtypes.accumulator(logits.dtype)
    each, total = contiguous_like(logits, target.shape, wide), contiguous_like(logits, (), wide)
    loss = contiguous_like(logits, target.shape if reduction == "none" else ())
    return loss, each, each, *[total] * (reduction == "mean")


@decomposition(
    _cross_entropy_metas,
    logits=lambda grad, logits, target, weight, other_results, ignore_index, reduction: (
        _cross_entropy_backward(
            grad,
            *(logits, target, weight, list(other_results)),
            ignore_index=ignore_index,
            reduction=reduction,
        )
    ),
)
def _cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, *, ignore_index: int, reduction: str
) -> tuple[Tensor, ...]:
    """Computes the loss from a matrix of logits, whose `log_softmax` a kernel need not store.

    It also returns the two terms of each row's `logsumexp`, and for a mean the total weight.
    """
    x, weight = widened(logits), None if weight is None else widened(weight)
    loss = _nll(x.log_softmax(1), target, weight, ignore_index=ignore_index, reduction=reduction)
    peak = x.detach().amax(1)
    found = loss.to(logits.dtype), peak, (x.detach() - peak.unsqueeze(1)).exp().sum(1).log()
    if reduction != "mean":
        return found
    return *found, _sample_weights(target, weight, ignore_index, x.dtype)[2].sum()
