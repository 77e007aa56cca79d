"""Ops that move an image's elements between its channels and its spatial dims."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, memory_format
from refflow.core.tensor.storage import Array
from refflow.ops.nn.images import check_image, image_format, in_format
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.operands import BOOLS, COMPLEX, FLOATS, require
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like, suggest_memory_format
from refflow.ops.rules.windows import Window, per_dim, window


@op("nn.functional.")
def unfold(
    input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """Copies each sliding window of an image into a column (im2col).

    The result is (batch, channels · kernel, windows).
    """
    check_image(input, 2, too_few=IndexError)
    sliding = window(2, kernel_size, stride, padding, dilation)
    require(input.dtype, BOOLS + FLOATS + COMPLEX)
    return _columns_of(input, sliding)


@op("nn.functional.")
def fold(
    input: Tensor,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Tensor:
    """Puts each column back as a window, and adds where they overlap.

    This is the transpose of `unfold`.
    """
    check_image(input, 1)
    sliding = window(2, kernel_size, stride, padding, dilation)
    size = per_dim("output_size", output_size, 2, least=0)
    taps, windows = math.prod(sliding.kernel), math.prod(sliding.output(size))
    if input.shape[-2] % taps or input.shape[-1] != windows:
        raise RuntimeError(
            f"input must have {windows} columns, of a length that is divisible by the {taps} "
            f"elements of the kernel, but has shape {tuple(input.shape)}"
        )
    require(input.dtype, BOOLS + FLOATS + COMPLEX)
    return _image_of(input, size, sliding)


def _columns_of(x: Tensor, window: Window) -> Tensor:
    rows, columns = x.shape[-3] * math.prod(window.kernel), math.prod(window.output(x.shape[-2:]))
    return _im2col(contiguous_like(x, (*x.shape[:-3], rows, columns)), x, window=window)


def _image_of(x: Tensor, size: Shape, window: Window) -> Tensor:
    shape = (*x.shape[:-2], x.shape[-2] // math.prod(window.kernel), *size)
    return _col2im(contiguous_like(x, shape), x, size=size, window=window)


@primitive(
    Rounding.EXACT, x=lambda grad, x_meta, window: _image_of(grad, x_meta.shape[-2:], window)
)
def _im2col(x: Array, *, window: Window) -> Array:
    return np.moveaxis(window.over(x), (-2, -1), (-4, -3))


@primitive(Rounding.SUM, x=lambda grad, window: _columns_of(grad, window))
def _col2im(x: Array, *, size: Shape, window: Window) -> Array:
    columns = x.reshape(-1, *window.kernel, *window.output(size))
    return window.add_up(np.moveaxis(columns, (1, 2), (3, 4)), size)


@op(aliases=["nn.functional.pixel_shuffle"])
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Rearranges (..., C · r², H, W) into (..., C, H · r, W · r), where `r` is the factor."""
    r = upscale_factor
    _check_factor(input, "upscale_factor", r)
    *batch, channels, height, width = input.shape
    if channels % r**2:
        raise RuntimeError(f"the {channels} channels are not divisible by upscale_factor² = {r**2}")
    squares = input.reshape(*batch, channels // r**2, r, r, height, width)
    shape = (*batch, channels // r**2, height * r, width * r)
    return _rearranged(squares.movedim((-4, -3), (-3, -1)), shape, image_format(input, 2), 1)


@op(aliases=["nn.functional.pixel_unshuffle"])
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Rearranges (..., C, H · r, W · r) into (..., C · r², H, W), which undoes `pixel_shuffle`."""
    r = downscale_factor
    _check_factor(input, "downscale_factor", r)
    *batch, channels, height, width = input.shape
    if height % r or width % r:
        raise RuntimeError(f"the size {height, width} is not divisible by downscale_factor {r}")
    squares = input.reshape(*batch, channels, height // r, r, width // r, r)
    shape = (*batch, channels * r**2, height // r, width // r)
    return _rearranged(squares.movedim((-3, -1), (-4, -3)), shape, image_format(input, 2), 3)


def _check_factor(x: Tensor, name: str, factor: int) -> None:
    if x.ndim < 3:
        raise RuntimeError(f"input must have at least 3 dims, not shape {tuple(x.shape)}")
    if factor < 1:
        raise RuntimeError(f"{name} must be positive, not {factor}")


@op(
    aliases=[
        "native_channel_shuffle",
        "nn.functional.channel_shuffle",
        "nn.functional.native_channel_shuffle",
    ]
)
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleaves the groups of channels: the first of each, then the second of each, and so on."""
    _check_factor(input, "groups", groups)
    channels = input.shape[1]
    if channels % groups:
        raise RuntimeError(f"the {channels} channels are not divisible by groups={groups}")
    grouped = input.reshape(replace_dim(input.shape, 1, groups, channels // groups))
    return _rearranged(grouped.transpose(1, 2), input.shape, suggest_memory_format(input), 2)


def _rearranged(x: Tensor, shape: Shape, format: memory_format, channel_dims: int) -> Tensor:
    """Reshapes `x` into new memory of the given format.

    In a channels-last one, the `channel_dims` dims after the batch become the channels.
    """
    if format is CONTIGUOUS:
        return in_format(x.clone(memory_format=CONTIGUOUS).view(shape))
    pixels = x.movedim(tuple(range(1, 1 + channel_dims)), tuple(range(-channel_dims, 0)))
    pixels = pixels.clone(memory_format=CONTIGUOUS).view(shape[0], *shape[2:], shape[1])
    return in_format(pixels.movedim(-1, 1), format)
