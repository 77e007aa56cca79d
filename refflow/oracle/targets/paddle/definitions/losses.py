"""Definitions of Paddle's losses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.oracle.case import Input
from refflow.oracle.cases.inputs import Draw, given
from refflow.oracle.targets.paddle.definitions.registry import F, defines, fractions, require


def _labels(draw: Draw, shape: tuple[int, ...], arguments: Mapping[str, Any]) -> Input:
    """Draws labels: class indices for an integer dtype, or else probabilities that sum to 1."""
    axis, logits = arguments["axis"], next(iter(arguments.values()))
    if "int" in draw.dtype:
        return draw.integers(shape, 0, max(logits.shape[axis], 1))
    weights = fractions(draw, shape, arguments).base
    return given(weights / weights.sum(axis, keepdims=True), draw.dtype)


@defines(f"{F}cross_entropy", label=_labels, weight=fractions)
def cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The classes lie along `axis`, and a label may keep that dim with a size of 1."""
    require(use_softmax and not label_smoothing, "use_softmax=False or label_smoothing")
    require(soft_label == label.is_floating_point(), "hard labels that are floats")
    require(weight is None or not soft_label, "a weight with soft labels")
    logits = input.movedim(axis, -1)
    rows = logits.reshape(-1, logits.shape[-1])
    target = label.movedim(axis, -1).reshape(rows.shape) if soft_label else label.flatten().long()
    loss = functional.cross_entropy(
        rows, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    if reduction != "none":
        return loss
    loss = loss.reshape(logits.shape[:-1])
    return loss.unsqueeze(axis) if label.ndim == input.ndim else loss


@defines(f"{F}softmax_with_cross_entropy", f"{F}cross_entropy", label=_labels)
def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Tensor | tuple[Tensor, Tensor]:
    require(label.ndim == logits.ndim, "a label without the dim of the classes")
    loss = cross_entropy(logits, label, None, ignore_index, "none", soft_label, axis)
    return (loss, logits.softmax(axis)) if return_softmax else loss


@defines(f"{F}square_error_cost", f"{F}mse_loss")
def square_error_cost(input: Tensor, label: Tensor) -> Tensor:
    return (input - label).square()


@defines(f"{F}log_loss", f"{F}binary_cross_entropy", input=fractions, label=fractions)
def log_loss(input: Tensor, label: Tensor, epsilon: float = 1e-4) -> Tensor:
    return -label * (input + epsilon).log() - (1 - label) * (1 - input + epsilon).log()


@defines(f"{F}label_smooth", "lerp", label=fractions, prior_dist=fractions)
def label_smooth(label: Tensor, prior_dist: Tensor | None = None, epsilon: float = 0.1) -> Tensor:
    return (1 - epsilon) * label + epsilon * (
        1 / label.shape[-1] if prior_dist is None else prior_dist
    )
