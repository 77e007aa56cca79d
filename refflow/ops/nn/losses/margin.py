"""Losses that are 0 once the right answer leads by a margin."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.linalg.distances import pairwise_distance
from refflow.ops.nn.activations import logsigmoid
from refflow.ops.nn.losses.classification import gradient_alone, reduced, reduction_named
from refflow.ops.rules.blocks import narrow_to_piece, pieces
from refflow.ops.rules.operands import FLOATS, require
from refflow.ops.shape.broadcasting import atleast_2d


@op("nn.functional.", in_float32=True, rows=0)
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes `max(0, margin - target · (input1 - input2))`, for targets of 1 and -1."""
    if not input1.ndim == input2.ndim == target.ndim:
        shapes = [tuple(x.shape) for x in (input1, input2, target)]
        raise RuntimeError(f"all three tensors must have as many dims, not shapes {shapes}")
    losses = (-target * (input1 - input2) + margin).clamp(min=0)
    return reduced(losses, reduction_named(reduction, size_average, reduce))


def _by_target(target: Tensor, if_alike: Tensor, if_unlike: Tensor) -> Tensor:
    return if_alike.where(target == 1, 0) + if_unlike.where(target == -1, 0)


@op("nn.functional.", in_float32=True, rows=0)
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes `input` where the target is 1, and `max(0, margin - input)` where it is -1.

    Any other target gives the sum of both.
    """
    losses = input.where(target != -1, 0) + (margin - input).clamp(min=0).where(target != 1, 0)
    return reduced(losses, reduction_named(reduction, size_average, reduce))


_LEAST_SQUARED_NORM = 1e-12


@op("nn.functional.", in_float32=True)
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes `1 - cos` where the target is 1, and `max(0, cos - margin)` where it is -1.

    `cos` is the cosine similarity of two rows.
    """
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        shapes = [tuple(x.shape) for x in (input1, input2, target)]
        raise RuntimeError(f"needs two vectors and a target, or batches of them, not {shapes}")
    first, second = ((x * x).sum(-1) + _LEAST_SQUARED_NORM for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    losses = _by_target(target, 1 - cosine, (cosine - margin).clamp(min=0))
    return reduced(losses, reduction_named(reduction, size_average, reduce))


@op("nn.functional.", in_float32=True, rows=1)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes `max(0, margin + d(anchor, positive) - d(anchor, negative))` in the `p`-norm."""
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction_named(reduction, size_average, reduce),
    )


@op("nn.functional.")
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[..., Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Computes `max(0, margin + d(anchor, positive) - d(anchor, negative))`.

    With `swap`, the negative's distance is to the nearer of the anchor and the positive.
    """
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, not {margin}")
    distance = distance_function or pairwise_distance
    losses = triplet_losses(anchor, positive, negative, distance, margin, swap)
    return reduced(losses, reduction_named(reduction))


def triplet_losses(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    distance: Callable[..., Tensor],
    margin: float,
    swap: bool,
) -> Tensor:
    if not anchor.ndim == positive.ndim == negative.ndim:
        shapes = [tuple(x.shape) for x in (anchor, positive, negative)]
        raise RuntimeError(f"all three tensors must have as many dims, not shapes {shapes}")
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return (margin + near - far).clamp(min=0)


def _check_scores(input: Tensor, target: Tensor) -> Tensor:
    """Checks the operands, and returns the scores as a batch of rows."""
    require(input.dtype, FLOATS)
    rows = atleast_2d(input)
    if input.ndim > 2 or not rows.shape[1]:
        raise RuntimeError(f"input must be a row of classes or a batch, not {tuple(input.shape)}")
    if target.dtype is not dtypes.int64:
        raise RuntimeError(f"target must be int64, not {target.dtype.name}")
    return cast(Tensor, rows)


@op("nn.functional.", in_float32=True)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Computes `Σ max(0, margin - x[target] + x[i]) ** p / classes` over the wrong classes `i`."""
    if p not in (1, 2) or (weight is not None and weight.ndim != 1):
        raise ValueError(f"p must be 1 or 2, and weight a vector; p is {p}")
    rows = _check_scores(input, target)
    if target.ndim > 1 or target.numel() != len(rows):
        raise RuntimeError(f"target must have {len(rows)} elements, not {tuple(target.shape)}")
    if weight is not None and len(weight) != rows.shape[1]:
        raise RuntimeError(f"weight must have {rows.shape[1]} elements, not {len(weight)}")
    right = target.reshape(len(rows), 1)
    shortfalls = (margin - rows.gather(1, right) + rows).relu()
    shortfalls = shortfalls if p == 1 else shortfalls.square()
    losses = shortfalls.scatter(1, right, 0).mean(1)
    losses = losses if weight is None else losses * weight.index_select(0, right[:, 0])
    return reduced(losses.view(target.shape), reduction_named(reduction, size_average, reduce))


@op("nn.functional.", in_float32=True)
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Sums `max(0, 1 - x[right] + x[wrong]) / classes` over all pairs of a right and a wrong class.

    A row of `target` lists the right classes, up to its first -1.
    """
    rows = _check_scores(input, target)
    if target.ndim > max(input.ndim, 1) or atleast_2d(target).shape != rows.shape:
        raise RuntimeError(
            f"target must have shape {tuple(input.shape)}, not {tuple(target.shape)}"
        )
    listed = target.reshape(rows.shape)
    counts = (listed == -1).cumsum(1) == 0
    right = listed.where(counts, 0)
    is_wrong = right.new_zeros(rows.shape).scatter_add(1, right, counts.long()) == 0
    losses = _shortfalls(rows, right, counts, is_wrong) / rows.shape[1]
    return reduced(losses.view(input.shape[:-1]), reduction_named(reduction, size_average, reduce))


def _shortfalls(rows: Tensor, right: Tensor, counts: Tensor, is_wrong: Tensor) -> Tensor:
    """Sums each row's pairs. A violated pair gives its two scores the gradients -1 and +1.

    Those are counted here, so that autograd need not store the classes² pairs.
    """
    x, classes = rows.detach(), rows.shape[1]
    sums, slopes = x.new_zeros(len(x)), right.new_zeros(x.shape)
    for run in pieces(x, classes, terms=x.numel() * classes, room=2 * x.numel()):
        these, count = narrow_to_piece(right, 1, run), narrow_to_piece(counts, 1, run)
        gaps = 1 - x.gather(1, these)[:, :, None] + x[:, None]
        gaps = gaps.relu().where(count[:, :, None] & is_wrong[:, None], 0)
        sums, is_short = sums + gaps.sum((1, 2)), gaps > 0
        slopes = (slopes + is_short.sum(1)).scatter_add(1, these, -is_short.sum(2))
    return sums + gradient_alone((rows * slopes).sum(1))


@op("nn.functional.", in_float32=True)
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Returns the mean over the last dim of `binary_cross_entropy_with_logits`."""
    losses = -target * logsigmoid(input) - (1 - target) * logsigmoid(-input)
    losses = (losses if weight is None else losses * weight).sum(input.ndim - 1) / input.size(-1)
    return reduced(losses, reduction_named(reduction, size_average, reduce))
