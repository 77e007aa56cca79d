"""Connectionist temporal classification: the loss of a label sequence whose timing is unknown."""

from __future__ import annotations

import math

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import decomposition
from refflow.core.tensor import Tensor
from refflow.ops.creation.from_data import as_tensor
from refflow.ops.creation.ranges import arange
from refflow.ops.nn.losses.classification import gradient_alone, reduced, reduction_named
from refflow.ops.rules.operands import FLOATS, INTEGERS, require
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.joining import cat, stack


@op("nn.functional.", in_float32=True)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Ints,
    target_lengths: Tensor | Ints,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Computes the negative log-probability of all alignments that spell the target.

    An alignment spells what is left after repeats are merged and blanks removed. `log_probs` is
    (time, batch, classes). `targets` has a padded row for each sample, or all targets concatenated.
    "mean" first divides each loss by its target's length.

    As in PyTorch, the gradient has an extra term `exp(log_probs)`. So it is right only after
    `log_softmax`, whose gradient removes that term.
    """
    require(log_probs.dtype, FLOATS)
    if (
        log_probs.ndim not in (2, 3)
        or not log_probs.numel()
        or not 0 <= blank < log_probs.shape[-1]
    ):
        raise RuntimeError(
            f"log_probs of shape {tuple(log_probs.shape)} is invalid for blank={blank}"
        )
    logs = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    times = _lengths("input_lengths", input_lengths, logs, len(logs))
    longest = targets.shape[-1] if targets.ndim else 0
    lengths = _lengths("target_lengths", target_lengths, logs, longest)
    is_live = (arange(len(logs), device=logs.device).unsqueeze(1) < times).unsqueeze(2)
    logs = logs.where(is_live, 0)  # The values past a sample's end are arbitrary.
    losses = -_log_likelihood(logs, _states(targets, lengths, blank), times, lengths)
    losses = losses + gradient_alone(logs.exp().sum((0, 2)))
    if zero_infinity:
        losses = losses.where(losses != math.inf, 0)
    if reduction_named(reduction) == "mean":
        losses = losses / lengths.clamp(min=1)
    return reduced(losses.view(log_probs.shape[1:-1]), reduction)


def _lengths(name: str, given: Tensor | Ints, logs: Tensor, most: int) -> Tensor:
    lengths = as_tensor(given, device=logs.device).flatten()
    listed = lengths.tolist()
    if (
        lengths.dtype.is_inexact
        or len(listed) != logs.shape[1]
        or not all(0 <= n <= most for n in listed)
    ):
        raise RuntimeError(f"{name} must be {logs.shape[1]} ints from 0 to {most}, not {listed}")
    return lengths.long()


def _states(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Puts a blank before, between and after the labels of each target, and pads with blanks."""
    require(targets.dtype, INTEGERS + FLOATS, "targets")
    place = arange(int(lengths.max()), device=lengths.device)
    exists = place < lengths.unsqueeze(1)
    if targets.ndim == 1 and len(targets) >= int(lengths.sum()):
        labels = targets[((lengths.cumsum(0) - lengths).unsqueeze(1) + place).where(exists, 0)]
    elif targets.ndim == 2 and len(targets) == len(lengths):
        labels = targets[:, : len(place)]
    else:
        raise RuntimeError(
            f"targets of shape {tuple(targets.shape)} lacks lengths {lengths.tolist()}"
        )
    states = lengths.new_full((len(lengths), 2 * len(place) + 1), blank)
    states[:, 1::2] = labels.long().where(exists, blank)
    return states


def _forward_variables(logs: Tensor, states: Tensor, times: Tensor) -> list[Tensor]:
    """Runs the forward algorithm. `reach[n, s]` is the log-probability of being in state `s`.

    At each step a path stays, moves on by one state, or skips the blank between two different
    labels. It returns `reach` after each step.
    """
    may_skip = states != states.roll(2, 1)
    reach = logs.new_full(states.shape, -math.inf)
    reach[:, 0] = 0
    never, found = logs.new_full((len(states), 2), -math.inf), []
    for time, emitted in enumerate(logs.gather(2, states.expand(len(logs), -1, -1))):
        before = cat([never, reach], 1)
        ways = [reach, before[:, 1:-1], before[:, :-2].where(may_skip, -math.inf)]
        reach = (_log_sum(stack(ways)) + emitted).where(time < times.unsqueeze(1), reach)
        found.append(reach)
    return found


def _ends(logs: Tensor, states: Tensor, lengths: Tensor) -> Tensor:
    """Returns 0 for the states in which a path may end, the last label and blank, and else -inf."""
    left = 2 * lengths.unsqueeze(1) - arange(states.shape[1], device=logs.device)
    return logs.new_zeros(states.shape).where((left == 0) | (left == 1), -math.inf)


def _total(reach: Tensor, ends: Tensor) -> Tensor:
    return _log_sum(reach.where(ends == 0, -math.inf).t())


@decomposition(lambda grad, logs, *_: contiguous_like(logs, logs.shape))
def _log_likelihood_backward(
    grad: Tensor, logs: Tensor, states: Tensor, times: Tensor, lengths: Tensor
) -> Tensor:
    """Runs the backward algorithm. `rest[n, s]` is the log-probability of finishing from state `s`.

    The gradient of a class at a step is the probability that a path emits it then.
    """
    reaches, rest = _forward_variables(logs, states, times), _ends(logs, states, lengths)
    total, may_skip = _total(reaches[-1], rest).unsqueeze(1), states != states.roll(2, 1)
    every = states.expand(len(logs), -1, -1)
    never, shares = logs.new_full((len(states), 2), -math.inf), []
    for time, emitted in reversed(list(enumerate(logs.gather(2, every)))):
        is_live = time < times.unsqueeze(1)
        is_used = is_live & (total != -math.inf) & (rest != -math.inf)
        share = (reaches[time] + rest - total).where(is_used, -math.inf).exp()
        shares.append(grad.unsqueeze(1) * share)
        onward = (rest + emitted).where(rest != -math.inf, -math.inf)
        skipped = cat([onward.where(may_skip, -math.inf), never], 1)[:, 2:]
        ways = [onward, cat([onward, never], 1)[:, 1:-1], skipped]
        rest = _log_sum(stack(ways)).where(is_live, rest)
    return logs.new_zeros(logs.shape).scatter_add(2, every, stack(shares[::-1]))


@decomposition(
    lambda logs, *_: contiguous_like(logs, logs.shape[1:2]),
    logs=lambda grad, logs, states, times, lengths: _log_likelihood_backward(
        grad, logs, states, times, lengths
    ),
)
def _log_likelihood(logs: Tensor, states: Tensor, times: Tensor, lengths: Tensor) -> Tensor:
    return _total(_forward_variables(logs, states, times)[-1], _ends(logs, states, lengths))


def _log_sum(terms: Tensor) -> Tensor:
    """Computes `logsumexp` over dim 0, with a gradient of 0 instead of NaN where there
    is no path.
    """
    is_possible = (terms != -math.inf).any(0)
    return terms.where(is_possible, 0).logsumexp(0).where(is_possible, -math.inf)
