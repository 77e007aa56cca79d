"""A sliding window as C sees it, which the plans for convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from refflow._fast.loops import Unsupported
from refflow._fast.native import Plan
from refflow._fast.staging import as_float32, contiguous, staged
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape
from refflow.ops.rules.windows import Window

WIDEST_VECTOR = 16  # floats: kernels whose vectors lie along the channels need so many


class Axis(NamedTuple):
    """A window that slides along one dim. By default, a dim that is not there."""

    input: int = 1
    output: int = 1
    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """More than the magnitude of any position along this dim that a kernel works out."""
        return self.input + self.padding + self.output * self.stride + self.size * self.dilation


def axes_of(window: Window, inputs: Shape, outputs: Shape) -> list[Axis]:
    """Along the last dims of an input and an output of these shapes."""
    sizes = inputs[-len(window.kernel) :], outputs[-len(window.kernel) :]
    fields = *sizes, window.kernel, window.stride, window.padding, window.dilation
    return [Axis(*each) for each in zip(*fields, strict=True)]


def padded_to(count: int, axes: Sequence[Axis]) -> list[Axis]:
    """As many axes as a kernel has, if its 32-bit positions can reach all of them."""
    largest_offset = sum(
        axis.reach * prod(inner.input for inner in axes[dim + 1 :]) for dim, axis in enumerate(axes)
    )
    if len(axes) > count or largest_offset >= 2**31:
        raise Unsupported
    return [Axis()] * (count - len(axes)) + list(axes)


def on_contiguous(plan: Plan, given: Sequence[Layout], results: int = 1) -> Kernel:
    """The kernels take float32. Integers after the first tensor are indices, and stay int64."""
    wanted = [
        contiguous(layout if at and layout.dtype is dtypes.int64 else as_float32(layout))
        for at, layout in enumerate(given)
    ]
    return staged(plan, given, wanted, results)
