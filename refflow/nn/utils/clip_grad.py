"""Gradient clipping. The `foreach` argument is accepted and has no effect on results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from refflow.autograd import no_grad
from refflow.core.messages import warn
from refflow.core.tensor import Tensor
from refflow.ops import tensor_lists
from refflow.ops.creation.factories import zeros

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not listed and isinstance(tensors, Iterator):
        warn("the parameters are an empty generator, perhaps used up, so no gradient is clipped")
    return listed


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [grad for parameter in _listed(parameters) if (grad := parameter.grad) is not None]


@no_grad()
def get_total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Returns the norm of all elements of the tensors together, as the norm of their norms."""
    order, listed = float(norm_type), _listed(tensors)
    if not listed:
        return zeros(())
    total = tensor_lists.total_norm(listed, order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"cannot clip by a non-finite norm of order {order}: it is {total.item()}. "
            "With error_if_nonfinite=False the gradients are scaled by it anyway"
        )
    return total


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Multiplies the gradients by `max_norm / (total_norm + 1e-6)`, if that is below 1."""
    factor = (float(max_norm) / (total_norm + 1e-6)).clamp(max=1.0)
    tensor_lists.scale_all(_gradients(parameters), factor)


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients to a total norm of at most `max_norm`, and returns the norm before."""
    parameters = _listed(parameters)
    total = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


clip_grad_norm = clip_grad_norm_  # This is its deprecated name.


@no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps each element of each gradient to within `clip_value` of zero."""
    for grad in _gradients(parameters):
        grad.clamp_(-float(clip_value), float(clip_value))
