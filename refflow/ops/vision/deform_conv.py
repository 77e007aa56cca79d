"""Deformable convolution, in which each tap of each window is moved by a learned offset."""

from __future__ import annotations

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor
from refflow.ops.nn.grid_sample import sample_at_pixels
from refflow.ops.nn.images import in_format, positions
from refflow.ops.rules.operands import FLOATS, require, same_dtype
from refflow.ops.rules.windows import Window, window
from refflow.ops.shape.joining import stack


@op("vision.", in_float32=True)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Convolves as `conv2d` does, but reads each tap at an offset, by bilinear interpolation.

    `offset` is (batch, offset groups · taps · 2, *output size), and holds y before x. Each offset
    group serves an equal share of the input's channels. `mask` has one channel for each such pair,
    and scales what is read. The number of the weight's groups follows from its shape.

    >>> image, weight = refflow.tensor([[[[0.0, 4.0]]]]), refflow.ones(1, 1, 1, 1)
    >>> offset = refflow.tensor([[[[0.0, 0.0]], [[0.25, 0.5]]]])
    >>> refflow.vision.deform_conv2d(image, offset, weight)
    tensor([[[[1., 2.]]]])
    """
    sliding = _check(input, offset, weight, bias, mask, (stride, padding, dilation))
    (batch, channels, *size), output = input.shape, offset.shape[2:]
    taps, area = weight.shape[2:].numel(), output.numel()
    offset_groups, groups = offset.shape[1] // (2 * taps), channels // weight.shape[1]

    images = input.reshape(batch * offset_groups, channels // offset_groups, *size)
    down, across = offset.reshape(batch * offset_groups, *sliding.kernel, 2, *output).unbind(3)
    rows, columns = (_undeformed(sliding, dim, output[dim], input) for dim in range(2))
    points = stack([across + columns[:, None], down + rows[:, None, :, None]], -1)
    patches = sample_at_pixels(images, points.view(batch * offset_groups, taps, area, 2))
    if mask is not None:
        patches = patches * mask.reshape(batch * offset_groups, 1, taps, area)

    depth = weight.shape[1] * taps
    filters = weight.reshape(groups, weight.shape[0] // groups, depth)
    result = filters @ patches.reshape(batch, groups, depth, area)
    result = result.reshape(batch, weight.shape[0], *output)
    return in_format(result if bias is None else result + bias[:, None, None])


def _undeformed(sliding: Window, dim: int, count: int, x: Tensor) -> Tensor:
    """Returns the pixel that a plain convolution reads along a dim, as (taps, outputs)."""
    taps = positions(sliding.kernel[dim], x) * sliding.dilation[dim] - sliding.padding[dim]
    return taps[:, None] + positions(count, x) * sliding.stride[dim]


def _check(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    steps: tuple[Ints, Ints, Ints],
) -> Window:
    shapes = f"input {tuple(x.shape)}, offset {tuple(offset.shape)}, weight {tuple(weight.shape)}"
    if not x.ndim == offset.ndim == weight.ndim == 4 or 0 in (*x.shape[1:], *weight.shape[1:]):
        raise RuntimeError(f"each needs 4 dims, of which only the first may be empty: {shapes}")
    require(x.dtype, FLOATS)
    same_dtype(input=x, offset=offset, weight=weight, bias=bias, mask=mask)
    groups, extra = divmod(x.shape[1], weight.shape[1])
    if extra or weight.shape[0] % groups:
        raise RuntimeError(f"the channels do not divide into groups: {shapes}")
    offset_groups, extra = divmod(offset.shape[1], 2 * weight.shape[2:].numel())
    if extra or not offset_groups or x.shape[1] % offset_groups:
        raise RuntimeError(f"offset needs two channels for each tap and group: {shapes}")
    sliding = window(2, weight.shape[2:], *steps)
    output, pairs = sliding.output(x.shape[2:]), offset.shape[1] // 2
    for name, given, wanted in (
        ("offset", offset, (x.shape[0], 2 * pairs, *output)),
        ("mask", mask, (x.shape[0], pairs, *output)),
        ("bias", bias, (weight.shape[0],)),
    ):
        if given is not None and given.shape != wanted:
            raise RuntimeError(f"{name} must have the shape {wanted}, not {tuple(given.shape)}")
    return sliding
