"""Convolution and its two gradients, as contractions that read `a` through sliding windows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

from refflow._cuda.kernels.nn import cudnn
from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.contraction import Contraction, across_image, contract, dim
from refflow._cuda.kernels.templates.loop_nests import Loop
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.ops.nn.convolution import _convolution, _convolution_input, _convolution_weight
from refflow.ops.rules.windows import Window


def _register(primitive: Primitive, direction: cudnn.Direction, own: cudnn.Maker) -> None:
    @backend.implements(primitive)
    def maker(
        *given: TensorMeta | None, window: Window, groups: int, size: Shape = ()
    ) -> Kernel | None:
        metas = [*filter(None, given)]
        if metas[0].dtype.is_complex:
            return None
        return cudnn.preferred(direction, own, metas, window, groups)


def _forward(metas: Sequence[TensorMeta], window: Window, groups: int) -> Kernel:
    """Describes the forward pass: the rows are output positions, and the columns are filters."""
    y, x, weight, *rest = metas
    bias = rest[0] if rest else None
    filters, channels = weight.shape[0] // groups, weight.shape[1]
    in_y, in_x, in_weight, in_bias = (
        y.strides,
        x.strides,
        weight.strides,
        bias.strides[0] if bias else 0,
    )
    group = dim(
        groups, filters * in_y[1], channels * in_x[1], filters * in_weight[0], filters * in_bias
    )
    work = Contraction(
        [group],
        [
            dim(y.shape[0], in_y[0], in_x[0]),
            *_sliding(x, y.shape[2:], window.stride, result=in_y[2:]),
        ],
        [dim(filters, in_y[1], b=in_weight[0], bias=in_bias)],
        [
            dim(channels, a=in_x[1], b=in_weight[1]),
            *_sliding(x, window.kernel, window.dilation, b=in_weight[2:]),
        ],
        _origin(x, [-pad for pad in window.padding]),
        x.shape[2:],
    )
    return contract([work], y, x, weight, bias)


def _to_weight(metas: Sequence[TensorMeta], window: Window, groups: int) -> Kernel:
    """Describes the weight's gradient: the rows are a filter's elements, summed over positions."""
    weight, x, y = metas
    filters, channels = weight.shape[0] // groups, weight.shape[1]
    in_y, in_x, in_weight = y.strides, x.strides, weight.strides
    work = Contraction(
        [dim(groups, filters * in_weight[0], channels * in_x[1], filters * in_y[1])],
        [
            dim(channels, in_weight[1], in_x[1]),
            *_sliding(x, window.kernel, window.dilation, result=in_weight[2:]),
        ],
        [dim(filters, in_weight[0], b=in_y[1])],
        [
            dim(y.shape[0], a=in_x[0], b=in_y[0]),
            *_sliding(x, y.shape[2:], window.stride, b=in_y[2:]),
        ],
        _origin(x, [-pad for pad in window.padding]),
        x.shape[2:],
    )
    return contract([work], weight, x, y, None)


def _to_input(metas: Sequence[TensorMeta], window: Window, groups: int) -> Kernel:
    """Describes the input's gradient as one convolution of `y` for each phase of the stride.

    That way no term is wasted on a gap.
    """
    x, y, weight = metas
    size = x.shape[2:]
    filters, channels = weight.shape[0] // groups, weight.shape[1]
    in_y, in_x, in_weight = y.strides, x.strides, weight.strides
    batches = [dim(groups, channels * in_x[1], filters * in_y[1], filters * in_weight[0])]
    images, columns = dim(x.shape[0], in_x[0], in_y[0]), [dim(channels, in_x[1], b=in_weight[1])]
    phases = [list(_phases(*each)) for each in zip(size, *window[:4], strict=True)]

    works = []
    if any(len(found) < min(n, s) for found, n, s in zip(phases, size, window.stride, strict=True)):
        everywhere = [images, *map(dim, size, in_x[2:])]
        # Inputs that no window reads get zeros.
        works.append(Contraction(batches, everywhere, columns, [dim(0)]))
    for phase in itertools.product(*phases):
        first, places, first_tap, taps, tap_step, output, output_step = zip(*phase, strict=True)
        rows = _sliding(y, places, [1] * len(size), result=_times(in_x[2:], window.stride))
        terms = _sliding(y, taps, output_step, b=_times(in_weight[2:], tap_step))
        starts = sum(_times(in_x[2:], first)), sum(_times(in_weight[2:], first_tap))
        works.append(
            Contraction(
                batches,
                [images, *rows],
                columns,
                [dim(filters, a=in_y[1], b=in_weight[0]), *terms],
                _origin(y, output, *starts),
                y.shape[2:],
                skips_outside=True,
            )
        )
    return contract(works, x, y, weight, None)


class _Phase(NamedTuple):
    """Inputs that lie a stride apart along one dim, and the taps that read them."""

    first: int
    places: int
    first_tap: int
    taps: int
    tap_step: int
    output: int  # The output whose window puts the first tap on the first input.
    output_step: int  # How that output changes with each tap.


def _phases(size: int, kernel: int, stride: int, padding: int, dilation: int) -> Iterator[_Phase]:
    """Returns the phases that at least one tap reads."""
    step = stride // gcd(stride, dilation)
    for tap in range(min(step, kernel)):
        back, first = divmod(tap * dilation - padding, stride)
        if first < size:
            places, taps = len(range(first, size, stride)), len(range(tap, kernel, step))
            yield _Phase(first, places, tap, taps, step, -back, -step * dilation // stride)


def _times(strides: Sequence[int], factors: Sequence[int]) -> Shape:
    return tuple(stride * factor for stride, factor in zip(strides, factors, strict=True))


def _sliding(
    image: TensorMeta,
    sizes: Shape,
    steps: Sequence[int],
    result: Shape = (0, 0, 0),
    b: Shape = (0, 0, 0),
) -> list[Loop]:
    """Returns a loop for each spatial dim, which moves across the image by its step."""
    return [
        across_image(dim(size, result[i], step * image.strides[2 + i], b[i]), (*[0] * i, step))
        for i, (size, step) in enumerate(zip(sizes, steps, strict=True))
    ]


def _origin(image: TensorMeta, point: Sequence[int], result: int = 0, b: int = 0) -> Shape:
    return across_image(dim(1, result, sum(_times(image.strides[2:], point)), b), point).strides


_register(_convolution, cudnn.FORWARD, _forward)
_register(_convolution_input, cudnn.TO_INPUT, _to_input)
_register(_convolution_weight, cudnn.TO_WEIGHT, _to_weight)
