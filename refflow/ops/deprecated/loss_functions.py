"""The losses as the top level has them, where `reduction` is a number: 0 none, 1 mean, 2 sum.

The default is 0, not the mean as in `nn.functional`.
"""

from __future__ import annotations

from functools import partial

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor
from refflow.ops.linalg.distances import pairwise_distance
from refflow.ops.nn.losses import ctc, elementwise_losses, margin as margin_losses
from refflow.ops.nn.losses.classification import reduced


def _named(reduction: int) -> str:
    """As in PyTorch, a number that names no reduction leaves the losses as they are."""
    return {1: "mean", 2: "sum"}.get(reduction, "none")


@op()
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = 0,
) -> Tensor:
    """That of `nn.functional`. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    return elementwise_losses.binary_cross_entropy_with_logits(
        input.expand_as(target), target, weight, reduction=_named(reduction), pos_weight=pos_weight
    )


@op()
def kl_div(
    input: Tensor, target: Tensor, reduction: int = 0, *, log_target: bool = False
) -> Tensor:
    """That of `nn.functional`. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    return elementwise_losses.kl_div(
        input, target, reduction=_named(reduction), log_target=log_target
    )


@op()
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    """That of `nn.functional`. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    return elementwise_losses.poisson_nll_loss(
        input, target, log_input, full, eps=eps, reduction=_named(reduction)
    )


@op()
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = 0
) -> Tensor:
    """That of `nn.functional`. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    return margin_losses.margin_ranking_loss(
        input1, input2, target, margin, reduction=_named(reduction)
    )


@op()
def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, reduction: int = 0
) -> Tensor:
    """That of `nn.functional`. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    return margin_losses.hinge_embedding_loss(input, target, margin, reduction=_named(reduction))


@op()
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = 0
) -> Tensor:
    """That of `nn.functional`. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    return margin_losses.cosine_embedding_loss(
        input1, input2, target, margin, reduction=_named(reduction)
    )


@op()
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = 0,
) -> Tensor:
    """That of `nn.functional`. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    distance = partial(pairwise_distance, p=p, eps=eps)
    losses = margin_losses.triplet_losses(anchor, positive, negative, distance, margin, swap)
    return reduced(losses, _named(reduction))


@op()
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Ints,
    target_lengths: Tensor | Ints,
    blank: int = 0,
    reduction: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """That of `nn.functional`. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    return ctc.ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, _named(reduction), zero_infinity
    )
