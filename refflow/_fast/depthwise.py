"""Plans for convolutions with one filter to a channel: depthwise.c and depthwise_last.c."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from refflow._fast.loops import Unsupported
from refflow._fast.native import ffi, new_plan
from refflow._fast.staging import as_float32, contiguous, staged, with_innermost
from refflow._fast.windows import WIDEST_VECTOR, Axis, axes_of, padded_to
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape
from refflow.ops.rules.windows import Window

_MOST_TAPS = 1 << 14  # the plan lists each
_MOST_PADDING = 1 << 20  # floats by which a canvas may exceed a few times its planes


class _Sweep(NamedTuple):
    """Along one dim: results `first`, `first + step`, ... and the taps that reach them."""

    first: int
    results: int
    step: int
    taps: list[tuple[int, int]]  # the tap's number, and what it reads for the first result


def convolution(
    y: Layout, x: Layout, weight: Layout, bias: Layout | None, *, window: Window, groups: int
) -> Kernel:
    given = [y, x, weight] if bias is None else [y, x, weight, bias]
    return _kernel("depthwise", given, (1, 0), window, groups, has_bias=bias is not None)


def convolution_input(
    x: Layout, y: Layout, weight: Layout, *, size: Shape, window: Window, groups: int
) -> Kernel:
    return _kernel("depthwise", [x, y, weight], (0, 1), window, groups, transposed=True)


def convolution_weight(
    weight: Layout, x: Layout, y: Layout, *, window: Window, groups: int
) -> Kernel:
    return _kernel("depthwise_weight", [weight, x, y], (1, 2), window, groups)


def _kernel(
    name: str,
    given: Sequence[Layout],
    images: tuple[int, int],
    window: Window,
    groups: int,
    transposed: bool = False,
    has_bias: bool = False,
) -> Kernel:
    """`images` says which of the layouts are the convolution's input and its output."""
    x, y = (given[at] for at in images)
    if not groups == x.shape[1] == y.shape[1] or math.prod(window.kernel) > _MOST_TAPS:
        raise Unsupported
    axes = padded_to(2, axes_of(window, x.shape, y.shape))
    fields = {"images": x.shape[0], "channels": groups, "axes": axes}
    fields |= {"transposed": transposed, "has_bias": has_bias}
    wanted = [contiguous(as_float32(layout)) for layout in given]
    if groups >= WIDEST_VECTOR and with_innermost(1, x) is x:
        name += "_last"
        for at in images:
            wanted[at] = with_innermost(1, as_float32(given[at]))
    else:
        fields |= _over_canvas(axes[0], axes[1], transposed)
    kernel = staged(new_plan("DepthwisePlan", name, **fields), given, wanted)
    vars(kernel)["fields"] = fields  # the plan does not keep its tables alive
    return kernel


def _sweeps(axis: Axis, transposed: bool) -> list[_Sweep]:
    reaches = [(tap, tap * axis.dilation - axis.padding) for tap in range(axis.size)]
    if not transposed:
        return [_Sweep(0, axis.output, 1, reaches)]
    stride = axis.stride
    return [
        _Sweep(
            first,
            len(range(first, axis.input, stride)),
            stride,
            [(tap, (first - at) // stride) for tap, at in reaches if (first - at) % stride == 0],
        )
        for first in range(min(stride, axis.input))
    ]


def _extent(sweeps: Sequence[_Sweep], stride: int) -> tuple[int, int]:
    """How far before the source the sweeps start to read, and over what length."""
    spans = [(at, at + (each.results - 1) * stride) for each in sweeps for _, at in each.taps]
    before = -min((first for first, _ in spans), default=0)
    return before, before + max((last for _, last in spans), default=0) + 1


def _over_canvas(down: Axis, across: Axis, transposed: bool) -> dict[str, Any]:
    row_stride, phases = (1, 1) if transposed else (down.stride, across.stride)
    rows, columns = _sweeps(down, transposed), _sweeps(across, transposed)
    (top, height), (left, width) = _extent(rows, row_stride), _extent(columns, phases)
    span = -(-width // phases) + WIDEST_VECTOR
    pitch = phases * span
    planes = down.input * (across.input + WIDEST_VECTOR) + down.output * across.output
    if height * pitch > min(4 * planes + _MOST_PADDING, 2**31) or planes >= 2**31:
        raise Unsupported

    passes: list[tuple[int, ...]] = []
    taps: list[tuple[int, int]] = []
    result_width = across.input if transposed else across.output
    for row, column in product(rows, columns):
        first_tap = len(taps)
        for (i, y), (j, x) in product(row.taps, column.taps):
            place, phase = divmod(x + left, phases)
            taps.append(((y + top) * pitch + phase * span + place, i * across.size + j))
        where = row.first * result_width + column.first, row.step * result_width, column.step
        passes.append((first_tap, len(taps) - first_tap, row.results, column.results, *where))
    source = (down.output, across.output) if transposed else (down.input, across.input)
    return {
        "canvas": (*source, top, left, height, phases, span, row_stride * pitch),
        "pass_count": len(passes),
        "passes": ffi.new("Pass[]", passes),
        "taps": ffi.new("Tap[]", taps),
    }
