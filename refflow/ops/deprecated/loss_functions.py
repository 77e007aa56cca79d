"""The top-level forms of some losses, whose `reduction` is a number: 0 none, 1 mean, 2 sum.

The default is 0, whereas `nn.functional` takes the mean.
"""

from __future__ import annotations

from functools import partial

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor
from refflow.ops.linalg.distances import pairwise_distance
from refflow.ops.nn.losses import ctc, elementwise_losses, margin as margin_losses
from refflow.ops.nn.losses.classification import reduced


def _reduction_name(reduction: int) -> str:
    """Converts a reduction's number to its name. As in PyTorch, an unknown number means "none"."""
    return {1: "mean", 2: "sum"}.get(reduction, "none")


@op()
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = 0,
) -> Tensor:
    """Computes the loss of `nn.functional`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""
    return elementwise_losses.binary_cross_entropy_with_logits(
        input.expand_as(target),
        target,
        weight,
        reduction=_reduction_name(reduction),
        pos_weight=pos_weight,
    )


@op()
def kl_div(
    input: Tensor, target: Tensor, reduction: int = 0, *, log_target: bool = False
) -> Tensor:
    """Computes the loss of `nn.functional`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""
    return elementwise_losses.kl_div(
        input, target, reduction=_reduction_name(reduction), log_target=log_target
    )


@op()
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    """Computes the loss of `nn.functional`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""
    return elementwise_losses.poisson_nll_loss(
        input, target, log_input, full, eps=eps, reduction=_reduction_name(reduction)
    )


@op()
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = 0
) -> Tensor:
    """Computes the loss of `nn.functional`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""
    return margin_losses.margin_ranking_loss(
        input1, input2, target, margin, reduction=_reduction_name(reduction)
    )


@op()
def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, reduction: int = 0
) -> Tensor:
    """Computes the loss of `nn.functional`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""
    return margin_losses.hinge_embedding_loss(
        input, target, margin, reduction=_reduction_name(reduction)
    )


@op()
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = 0
) -> Tensor:
    """Computes the loss of `nn.functional`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""
    return margin_losses.cosine_embedding_loss(
        input1, input2, target, margin, reduction=_reduction_name(reduction)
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
    """Computes the loss of `nn.functional`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""
    distance = partial(pairwise_distance, p=p, eps=eps)
    losses = margin_losses.triplet_losses(anchor, positive, negative, distance, margin, swap)
    return reduced(losses, _reduction_name(reduction))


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
    """Computes the loss of `nn.functional`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""
    return ctc.ctc_loss(
        log_probs,
        targets,
        input_lengths,
        target_lengths,
        blank,
        _reduction_name(reduction),
        zero_infinity,
    )
