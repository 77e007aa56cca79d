"""Transposed convolution, and the other spellings of convolution."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy
from refflow.core.tensor import Tensor
from refflow.ops.nn.convolution import (
    _convolution_input,
    check_operands,
    check_rank,
    conv1d,
    conv2d,
    conv3d,
    result_meta,
    shapes_of,
)
from refflow.ops.nn.images import along, in_format
from refflow.ops.nn.padding import constant_pad_nd
from refflow.ops.rules.windows import per_dim, window


@op(aliases=["nn.functional.conv_transpose1d"], in_float32=True)
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """Applies a transposed convolution over the last dim. See `conv_transpose2d`."""
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@op(aliases=["nn.functional.conv_transpose2d"], in_float32=True)
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """Applies the transpose of `conv2d`: each element adds a scaled filter to a window.

    `weight` is (channels, filters / groups, height, width). The result is the smallest image that
    `conv2d` maps to the size of `input`, plus `output_padding` at the end of each dim.

    >>> F.conv_transpose2d(refflow.ones(1, 4, 8, 8), refflow.ones(4, 2, 2, 2), stride=2).shape
    refflow.Size([1, 2, 16, 16])
    """
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


@op(aliases=["nn.functional.conv_transpose3d"], in_float32=True)
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """Applies a transposed convolution over the last three dims. See `conv_transpose2d`."""
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


@op()
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """Applies any of `conv1d` to `conv_transpose3d` to a batch, chosen by the rank of `weight`."""
    if input.ndim != weight.ndim or weight.ndim not in (3, 4, 5):
        raise RuntimeError(
            f"input and weight must both have 3, 4 or 5 dims, not {input.ndim} and {weight.ndim}"
        )
    if transposed:
        function = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[weight.ndim - 3]
        return function(input, weight, bias, stride, padding, output_padding, groups, dilation)
    plain = (conv1d, conv2d, conv3d)[weight.ndim - 3]
    return plain(input, weight, bias, stride, padding, dilation, groups)


@op(aliases=["nn.functional.conv_tbc"])
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """Applies `conv1d` to (time, batch, channels), with a weight of (time, channels, filters)."""
    if input.ndim != 3 or weight.ndim != 3:
        raise RuntimeError(f"input and weight must have 3 dims, not {input.ndim} and {weight.ndim}")
    y = conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return in_format(y.permute(2, 0, 1))


def _transposed(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Tensor:
    x = input.unsqueeze(0) if input.ndim == rank + 1 else input
    _check(rank, x, weight, bias, groups)
    sliding = window(rank, weight.shape[2:], stride, padding, dilation)
    extra = per_dim("output_padding", output_padding, rank, least=0)
    if any(map(operator.ge, extra, map(max, sliding.stride, sliding.dilation))):
        raise RuntimeError(f"output_padding {extra} must be less than the stride or the dilation")
    size = tuple(map(operator.add, sliding.input(x.shape[2:]), extra))
    if min(size) < 1:
        raise RuntimeError(f"the output size {size} is too small, for padding {sliding.padding}")
    result = result_meta((x.shape[0], weight.shape[1] * groups, *size), x, weight)
    if sliding.output(size) == x.shape[2:]:
        y = _convolution_input(result, x, weight, size=size, window=sliding, groups=groups)
    # An output padding of a stride or more makes room for windows that have no input element.
    else:
        whole = _transposed(rank, x, weight, None, stride, 0, 0, groups, dilation)
        whole = constant_pad_nd(whole, [width for n in reversed(extra) for width in (0, n)])
        y = copy(
            result,
            constant_pad_nd(whole, [-n for n in reversed(sliding.padding) for _ in range(2)]),
        )
    if bias is not None:
        y += along(-1 - rank, bias)
    return y.squeeze(0) if input.ndim == rank + 1 else y


def _check(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    check_rank(rank, x, weight)
    channels, filters = weight.shape[0], weight.shape[1] * groups
    if (
        filters < 1
        or groups < 1
        or channels < groups
        or channels % groups
        or x.shape[1] != channels
    ):
        raise RuntimeError(f"the channels do not match groups={groups}: {shapes_of(x, weight)}")
    check_operands(x, weight, bias, filters)
