"""Plans for convolution and pooling: csrc/kernels/convolution.c and pooling.c."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from refflow._fast.loops import Unsupported
from refflow._fast.native import kernel_of, new_plan
from refflow._fast.staging import contiguous, contiguous_float32, staged
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape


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


def axes_of(*columns: Shape) -> list[Axis]:
    """From each field of `Axis` for every dim, an `Axis` for each dim."""
    return [Axis(*fields) for fields in zip(*columns, strict=True)]


def _padded(axes: Sequence[Axis], count: int) -> list[Axis]:
    largest_offset = sum(
        axis.reach * prod(inner.input for inner in axes[dim + 1 :]) for dim, axis in enumerate(axes)
    )
    if len(axes) > count or largest_offset >= 2**31:
        raise Unsupported
    return [Axis()] * (count - len(axes)) + list(axes)


def convolution_kernel(
    name: str, given: Sequence[Layout], images: int, weight: Shape, groups: int, axes: list[Axis]
) -> Kernel:
    """Runs the convolution or one of its gradients, as `name` says, on tensors in C's order."""
    plan = new_plan(
        "ConvolutionPlan",
        name,
        images=images,
        groups=groups,
        input_channels=weight[1],
        output_channels=weight[0] // groups,
        axes=_padded(axes, 3),
    )
    wanted = [contiguous_float32(layout) for layout in given]
    return staged(kernel_of(plan, len(given)), given, wanted)


def pooling_kernel(name: str, given: Sequence[Layout], results: int, axes: list[Axis]) -> Kernel:
    """Runs max pooling or its gradient. Dims before those of `axes` are independent planes."""
    planes = prod(given[0].shape[: -len(axes)])
    plan = new_plan("PoolingPlan", name, planes=planes, axes=_padded(axes, 2))
    wanted = [
        contiguous_float32(layout) if layout.dtype.is_inexact else contiguous(layout)
        for layout in given
    ]
    return staged(kernel_of(plan, len(given)), given, wanted, results)
