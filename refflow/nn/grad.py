"""The gradients of convolutions, as functions that need no forward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refflow.core.dispatch.arguments import Ints
from refflow.core.tensor import Tensor
from refflow.ops.creation.factories import empty
from refflow.ops.nn import convolution
from refflow.ops.rules.operands import same_dtype
from refflow.ops.rules.windows import Window, window

__all__ = [
    "conv1d_input",
    "conv1d_weight",
    "conv2d_input",
    "conv2d_weight",
    "conv3d_input",
    "conv3d_weight",
]


def _window(
    rank: int, sizes: Sequence[Sequence[int]], grad: Tensor, geometry: Sequence[Ints], groups: int
) -> Window:
    """Checks that a convolution of these input and weight sizes has the shape of `grad`."""
    x, weight = (empty(tuple(size), device="meta") for size in sizes)
    convolution._check(rank, x, weight, None, groups)
    stride, padding, dilation = geometry
    sliding = window(rank, weight.shape[2:], stride, padding, dilation)
    expected = (len(x), len(weight), *sliding.output(x.shape[2:]))
    if grad.shape != expected:
        raise RuntimeError(f"grad_output must have shape {expected}, not {tuple(grad.shape)}")
    return sliding


def _input_gradient(rank: int) -> Callable[..., Tensor]:
    def gradient(
        input_size: Sequence[int],
        weight: Tensor,
        grad_output: Tensor,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """Returns the gradient of a convolution with respect to its input."""
        same_dtype(weight=weight, grad_output=grad_output)
        geometry = stride, padding, dilation
        sliding = _window(rank, (input_size, weight.shape), grad_output, geometry, groups)
        return convolution._to_input(grad_output, weight, tuple(input_size), sliding, groups)

    gradient.__name__ = gradient.__qualname__ = f"conv{rank}d_input"
    return gradient


def _weight_gradient(rank: int) -> Callable[..., Tensor]:
    def gradient(
        input: Tensor,
        weight_size: Sequence[int],
        grad_output: Tensor,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """Returns the gradient of a convolution with respect to its weight."""
        same_dtype(input=input, grad_output=grad_output)
        geometry = stride, padding, dilation
        sliding = _window(rank, (input.shape, weight_size), grad_output, geometry, groups)
        return convolution._to_weight(input, grad_output, tuple(weight_size), sliding, groups)

    gradient.__name__ = gradient.__qualname__ = f"conv{rank}d_weight"
    return gradient


conv1d_input, conv2d_input, conv3d_input = map(_input_gradient, (1, 2, 3))
conv1d_weight, conv2d_weight, conv3d_weight = map(_weight_gradient, (1, 2, 3))
