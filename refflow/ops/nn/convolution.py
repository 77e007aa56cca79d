"""Convolution over one, two or three dims.

Convolution is linear in its input and in its weight, and so are both its gradients. The three
primitives here are therefore the gradients of one another, to any order. In their formulas, `n` is
the batch, `g` the group, `c` and `f` the input and output channels of a group, `xyz` a position in
the output and `ijk` a position in the kernel.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.creation.factories import zeros_like
from refflow.ops.rules.batching import batching_rule, fold, unfold
from refflow.ops.rules.blocks import blocks
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, require, same_dtype
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like, suggest_memory_format
from refflow.ops.rules.windows import Window, window
from refflow.ops.shape.joining import cat


@op(aliases=["nn.functional.conv1d"])
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves over the last dim. The arguments are those of `conv2d`.

    >>> F.conv1d(refflow.tensor([[1.0, 2.0, 4.0]]), refflow.tensor([[[-1.0, 1.0]]]))
    tensor([[1., 2.]])
    """
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@op(aliases=["nn.functional.conv2d"])
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slides the filters `weight` over an image, and takes a dot product with each window.

        y[n, f, i, j] = bias[f] + Σ weight[f, c, k, l] · input[n, c, i + k, j + l]

    That is the formula for the default stride, padding and dilation. The filters are not flipped.
    `input` is (batch, channels, height, width), where the batch may be left out, and `weight` is
    (filters, channels / groups, height, width). `padding` adds zeros, and may be "valid" for none
    or "same" to keep the size. The result is channels-last if either operand is.

    >>> F.conv2d(refflow.ones(8, 3, 32, 32), refflow.ones(16, 3, 3, 3), stride=2, padding=1).shape
    refflow.Size([8, 16, 16, 16])
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@op(aliases=["nn.functional.conv3d"])
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves over the last three dims. The arguments are those of `conv2d`."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


def _convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Tensor:
    if input.ndim == rank + 1:
        batch = input.unsqueeze(0)
        return _convolve(rank, batch, weight, bias, stride, padding, dilation, groups).squeeze(0)
    _check(rank, input, weight, bias, groups)
    if isinstance(padding, str):
        input, padding = _named_padding(
            input, window(rank, weight.shape[2:], stride, 0, dilation), padding
        )
    images, filters = input._desc.shape, weight._desc.shape
    sliding = window(rank, filters[2:], stride, padding, dilation)
    result = result_meta((images[0], filters[0], *sliding.output(images[2:])), input, weight)
    return _convolution(result, input, weight, bias, window=sliding, groups=groups)


def result_meta(shape: Shape, first: Tensor, second: Tensor) -> TensorMeta:
    format = suggest_memory_format(first)
    return contiguous_like(
        first, shape, format=suggest_memory_format(second) if format is CONTIGUOUS else format
    )


def _check(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    check_rank(rank, x, weight)
    filters, channels = weight._desc.shape[:2]
    if groups < 1 or filters < groups or filters % groups or x.shape[1] != channels * groups:
        raise RuntimeError(f"the channels do not match groups={groups}: {shapes_of(x, weight)}")
    check_operands(x, weight, bias, filters)


def check_rank(rank: int, x: Tensor, weight: Tensor) -> None:
    if x.ndim != rank + 2 or weight.ndim != rank + 2:
        raise RuntimeError(
            f"expected {rank + 2} dims, or one fewer in the input, but {shapes_of(x, weight)}"
        )


def shapes_of(x: Tensor, weight: Tensor) -> str:
    return f"input has shape {tuple(x.shape)} and weight {tuple(weight.shape)}"


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, filters: int) -> None:
    if not x.numel() and x.shape[:2].numel():
        raise RuntimeError(
            f"only the batch and the channels may be empty, but input has shape {tuple(x.shape)}"
        )
    if bias is not None and bias._desc.shape != (filters,):
        raise RuntimeError(f"bias must have shape ({filters},), not {tuple(bias.shape)}")
    same_dtype(input=x, weight=weight, bias=bias)
    require(x.dtype, INTEGERS + FLOATS + COMPLEX)


def _named_padding(x: Tensor, unpadded: Window, name: str) -> tuple[Tensor, Ints]:
    """Resolves "valid" or "same" to a padding for both sides.

    Where "same" needs one more zero at the end, it is appended to `x`.
    """
    if name == "valid":
        return x, 0
    if name != "same":
        raise RuntimeError(f"padding must be ints, 'valid' or 'same', not {name!r}")
    if max(unpadded.stride) > 1:
        raise RuntimeError(f"padding='same' needs a stride of 1, not {unpadded.stride}")
    for dim, extent in enumerate(unpadded.extent, 2):
        if extent % 2 == 0:
            x = cat([x, zeros_like(x.narrow(dim, 0, 1))], dim)
    return x, [(extent - 1) // 2 for extent in unpadded.extent]


def _grouped(x: Array, dim: int, groups: int) -> Array:
    """Splits the channels in `dim` into the group and the channel within it."""
    return x.reshape(replace_dim(x.shape, dim, groups, x.shape[dim] // groups))


def _einsum(formula: str, window: Window, *operands: Array) -> Array:
    """Evaluates a formula that is written for three spatial dims on as many as the window has."""
    rank = len(window.kernel)
    formula = formula.replace("xyz", "xyz"[:rank]).replace("ijk", "ijk"[:rank])
    return np.einsum(formula, *operands, optimize=True)


# The windows of an image are a view, but `einsum` would copy them, which takes the image's memory
# once per tap. So these three evaluate a formula for one block of the kernel's taps at a time.


def _sum_over_taps(
    formula: str, window: Window, windows: Array, filters: Array, image: Array
) -> Array:
    """Evaluates a formula whose result has no taps, by adding up the blocks."""
    positions = math.prod(windows.shape[3 : -len(window.kernel)])
    room = image.size + filters.size + len(image) * math.prod(filters.shape[:2]) * positions
    terms = (
        _einsum(formula, window, windows[..., *taps], filters[..., *taps])
        for taps in blocks(window.kernel, windows.size, room)
    )
    return functools.reduce(np.add, terms)


def _add_to_windows(
    formula: str, window: Window, outputs: Array, filters: Array, windows: Array, image: Array
) -> None:
    """Adds the result of a formula to `windows`, which are overlapping views of `image`."""
    for taps in blocks(window.kernel, windows.size, image.size + filters.size + outputs.size):
        window.add_to(windows[..., *taps], _einsum(formula, window, outputs, filters[..., *taps]))


def _for_each_tap(
    formula: str, window: Window, windows: Array, outputs: Array, image: Array
) -> Array:
    """Evaluates a formula whose result has the shape of the filters, block by block."""
    shape = (*outputs.shape[1:3], windows.shape[2], *window.kernel)
    filters = np.empty(shape, np.result_type(windows, outputs))
    for taps in blocks(window.kernel, windows.size, image.size + filters.size + outputs.size):
        filters[..., *taps][...] = _einsum(formula, window, windows[..., *taps], outputs)
    return filters


def _forward(x: Tensor, weight: Tensor, shape: Shape, window: Window, groups: int) -> Tensor:
    return _convolution(
        result_meta(shape, x, weight), x, weight, None, window=window, groups=groups
    )


def _to_input(y: Tensor, weight: Tensor, shape: Shape, window: Window, groups: int) -> Tensor:
    result = result_meta(shape, y, weight)
    return _convolution_input(
        result, y, weight.conj(), size=shape[2:], window=window, groups=groups
    )


def _to_weight(x: Tensor, y: Tensor, shape: Shape, window: Window, groups: int) -> Tensor:
    return _convolution_weight(result_meta(shape, x, y), x.conj(), y, window=window, groups=groups)


@primitive(
    Rounding.SUM,
    linear_in=[("x", "bias"), ("weight", "bias")],
    x=lambda grad, weight, x_meta, window, groups: _to_input(
        grad, weight, x_meta.shape, window, groups
    ),
    weight=lambda grad, x, weight_meta, window, groups: _to_weight(
        x, grad, weight_meta.shape, window, groups
    ),
    bias=lambda grad: grad.sum([0, *range(2, grad.ndim)]),
)
def _convolution(
    x: Array, weight: Array, bias: Array | None, *, window: Window, groups: int
) -> Array:
    windows, filters = window.over(_grouped(x, 1, groups)), _grouped(weight, 0, groups)
    y = _sum_over_taps("ngcxyzijk,gfcijk->ngfxyz", window, windows, filters, x)
    return y if bias is None else y + bias.reshape(groups, -1, *[1] * len(window.kernel))


@primitive(
    Rounding.SUM,
    linear_in=["y", "weight"],
    y=lambda grad, weight, y_meta, window, groups: _forward(
        grad, weight.conj(), y_meta.shape, window, groups
    ),
    weight=lambda grad, y, weight_meta, window, groups: _to_weight(
        grad.conj(), y.conj(), weight_meta.shape, window, groups
    ),
)
def _convolution_input(
    y: Array, weight: Array, *, size: Shape, window: Window, groups: int
) -> Array:
    """Computes the gradient of the input: each output adds its scaled filter to its window."""
    outputs, filters = _grouped(y, 1, groups), _grouped(weight, 0, groups)
    x, windows = window.canvas((len(y), groups, weight.shape[1], *size), np.result_type(y, weight))
    _add_to_windows("ngfxyz,gfcijk->ngcxyzijk", window, outputs, filters, windows, x)
    return x


@primitive(
    Rounding.SUM,
    linear_in=["x", "y"],
    x=lambda grad, y, x_meta, window, groups: _to_input(
        y.conj(), grad.conj(), x_meta.shape, window, groups
    ),
    y=lambda grad, x, y_meta, window, groups: _forward(
        x.conj(), grad, y_meta.shape, window, groups
    ),
)
def _convolution_weight(x: Array, y: Array, *, window: Window, groups: int) -> Array:
    """Computes the gradient of the weight: the sum of all windows, each scaled by its output."""
    windows, outputs = window.over(_grouped(x, 1, groups)), _grouped(y, 1, groups)
    return _for_each_tap("ngcxyzijk,ngfxyz->gfcijk", window, windows, outputs, x)


# Under `vmap`, samples that share their filters join the batch of images (see
# `transforms/signatures.py`). Otherwise each sample becomes a group of channels of its own.


def _channels(result: TensorMeta, dim: int) -> Shape:
    """Returns the shape of a batched result once its samples are concatenated along `dim`."""
    size, *shape = result.shape
    return (*shape[:dim], size * shape[dim], *shape[dim + 1 :])


@batching_rule(_convolution)
def _batched_convolution(
    result: TensorMeta, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor | None:
    size = result.shape[0]
    if not size or (len(weight) == 1 and (bias is None or len(bias) == 1)):
        return None
    x, weight = fold(x, size, 1), fold(weight, size, 0)
    bias = None if bias is None else fold(bias, size, 0)
    meta = result_meta(_channels(result, 1), x, weight)
    y = _convolution(meta, x, weight, bias, window=window, groups=size * groups)
    return unfold(y, result, 1)


@batching_rule(_convolution_input)
def _batched_convolution_input(
    result: TensorMeta, y: Tensor, weight: Tensor, size: Shape, window: Window, groups: int
) -> Tensor | None:
    count = result.shape[0]
    if not count or len(weight) == 1:
        return None
    y, weight = fold(y, count, 1), fold(weight, count, 0)
    meta = result_meta(_channels(result, 1), y, weight)
    x = _convolution_input(meta, y, weight, size=size, window=window, groups=count * groups)
    return unfold(x, result, 1)


@batching_rule(_convolution_weight)
def _batched_convolution_weight(
    result: TensorMeta, x: Tensor, y: Tensor, window: Window, groups: int
) -> Tensor | None:
    if not (size := result.shape[0]):
        return None
    x, y = fold(x, size, 1), fold(y, size, 1)
    meta = result_meta(_channels(result, 0), x, y)
    return unfold(_convolution_weight(meta, x, y, window=window, groups=size * groups), result, 0)
