"""Plans for convolution: csrc/kernels/winograd.c where that pays, and else convolution.c."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from refflow._fast import matmul
from refflow._fast.native import DeclinedError, Plan, new_plan
from refflow._fast.staging import as_float32, contiguous, staged
from refflow._fast.windows import axes_of, on_contiguous, padded_to
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape
from refflow.core.tensor import Tensor
from refflow.ops.rules.windows import Window

USES_WINOGRAD = os.environ.get("REFFLOW_WINOGRAD") != "0"
_FEWEST_CHANNELS = 24  # below, the transforms cost more than they save
_FEWEST_TILES = 4  # each weight is transformed too
_PLAIN_3X3 = (3, 3), (1, 1), (1, 1), 1  # kernel, stride, dilation and groups


def convolution(
    y: Layout, x: Layout, weight: Layout, bias: Layout | None, *, window: Window, groups: int
) -> Kernel:
    if matrices := _as_matrices(window, groups, y, x, weight):
        return matmul.linear(matrices[0], matrices[1], matrices[2], bias)
    given = [y, x, weight] if bias is None else [y, x, weight, bias]
    direct = on_contiguous(_direct("convolution", x, y, window, groups), given)
    if not suits_winograd(x, y, window, groups):
        return direct
    wanted = [as_float32(y), as_float32(x), *(contiguous(as_float32(each)) for each in given[2:])]
    strides = 9 * x.shape[1], 9
    plan = winograd_plan("winograd", wanted[1], wanted[0], window.padding, strides)
    return or_else(staged(plan, given, wanted), direct)


def convolution_input(
    x: Layout, y: Layout, weight: Layout, *, size: Shape, window: Window, groups: int
) -> Kernel:
    given = [x, y, weight]
    if matrices := _as_matrices(window, groups, *given):
        return matmul.matmul(*matrices)
    direct = on_contiguous(_direct("convolution_input_gradient", x, y, window, groups), given)
    if not suits_winograd(x, y, window, groups):
        return direct
    wanted = [as_float32(x), as_float32(y), contiguous(as_float32(weight))]
    padding, strides = [2 - each for each in window.padding], (9, 9 * x.shape[1])
    plan = winograd_plan("winograd", wanted[1], wanted[0], padding, strides, flipped=True)
    return or_else(staged(plan, given, wanted), direct)


def convolution_weight(
    weight: Layout, x: Layout, y: Layout, *, window: Window, groups: int
) -> Kernel:
    given = [weight, x, y]
    if matrices := _as_matrices(window, groups, x, y, weight):
        inputs, outputs, filters = matrices
        return matmul.matmul(matmul.transposed(filters), matmul.transposed(inputs), outputs)
    return on_contiguous(_direct("convolution_weight_gradient", x, y, window, groups), given)


def _as_matrices(window: Window, groups: int, a: Layout, b: Layout, weight: Layout) -> list[Layout]:
    """For a 1×1 window over channels-last images: each as pixels × channels, and the weight."""
    is_plain = groups == 1 and {*window.kernel, *window.stride} == {1} and not any(window.padding)
    order = (1, *range(a.ndim - 1, 1, -1), 0)
    if not is_plain or a.shape[2:] != b.shape[2:] or not all(x.is_dense_in(order) for x in (a, b)):
        return []
    images = [x.restrided((x.numel // x.shape[1], x.shape[1]), (x.shape[1], 1)) for x in (a, b)]
    return [*images, weight.restrided(weight.shape[:2], weight.strides[:2])]


def _direct(kernel: str, x: Layout, y: Layout, window: Window, groups: int) -> Plan:
    return new_plan(
        "ConvolutionPlan",
        kernel,
        images=x.shape[0],
        groups=groups,
        input_channels=x.shape[1] // groups,
        output_channels=y.shape[1] // groups,
        axes=padded_to(3, axes_of(window, x.shape, y.shape)),
    )


def suits_winograd(x: Layout, y: Layout, window: Window, groups: int) -> bool:
    if not USES_WINOGRAD or (window.kernel, window.stride, window.dilation, groups) != _PLAIN_3X3:
        return False
    images, filters, height, width = y.shape
    tiles = images * -(-height // 4) * -(-width // 4)
    mostly_fills_tiles = 2 * images * height * width >= 16 * tiles
    is_large = min(x.shape[1], filters) >= _FEWEST_CHANNELS and tiles >= _FEWEST_TILES
    return is_large and mostly_fills_tiles and max(window.padding) <= 2


def winograd_plan(
    kernel: str,
    inputs: Layout,
    outputs: Layout,
    padding: Sequence[int],
    strides: tuple[int, int],
    **others: Any,
) -> Plan:
    def maps(layout: Layout) -> tuple[Any, ...]:
        return *layout.shape[1:], *layout.strides

    return new_plan(
        "WinogradPlan",
        kernel,
        images=inputs.shape[0],
        top=padding[0],
        left=padding[1],
        inputs=maps(inputs),
        outputs=maps(outputs),
        filter_stride=strides[0],
        channel_stride=strides[1],
        **others,
    )


def or_else(first: Kernel, second: Kernel) -> Kernel:
    def kernel(*tensors: Tensor) -> None:
        try:
            first(*tensors)
        except DeclinedError:
            second(*tensors)

    return kernel
