"""Padding. Widths come in (before, after) pairs, last dim first. Negative widths crop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy, decomposition
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import Shape, TensorMeta, memory_format
from refflow.core.tensor.storage import Array
from refflow.ops.nn.images import (
    check_image,
    image_format,
    in_format,
    lazy_table,
    select_spatial,
    tabulated,
)
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, checked_constant, require
from refflow.ops.rules.result_meta import (
    CHANNELS_LAST,
    CONTIGUOUS,
    contiguous_like,
    suggest_memory_format,
)
from refflow.ops.shape.views import piecewise_linear


@op("nn.functional.")
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pads `input` with `value`, which is 0 by default, or with its own elements.

    `pad` lists the widths before and after each dim, starting from the last. Padding `abc` by two
    on each side gives `cb|abc|ba` in mode "reflect", `aa|abc|cc` in "replicate" and `bc|abc|ab` in
    "circular". These three modes pad all the dims after the channels.

    >>> F.pad(refflow.tensor([1, 2]), (1, 2))
    tensor([0, 1, 2, 0, 0])
    """
    if mode == "constant":
        return constant_pad_nd(input, pad, 0 if value is None else value)
    widths = _widths(input, pad)
    if mode not in _SOURCES:
        raise NotImplementedError(
            f"mode must be 'constant', 'reflect', 'replicate' or 'circular', not {mode!r}"
        )
    if value:
        raise RuntimeError(f"mode {mode!r} takes no value, but it is {value}")
    rank = len(widths)
    if not 1 <= rank <= 3 or input.ndim - rank not in (1, 2):
        raise NotImplementedError(
            f"mode {mode!r} pads 1 to 3 dims, which follow the channels and perhaps a batch, "
            f"but pad has length {len(pad)} and input shape {tuple(input.shape)}"
        )
    if mode != "circular":
        check_image(input, rank)
        require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    for dim, (before, after) in widths.items():
        _check_widths(mode, input.shape[dim], before, after)
    padded: Tensor = _edge_pad(
        input if mode == "circular" else piecewise_linear(input), mode=mode, widths=tuple(pad)
    )
    return padded


def _edge_padded_meta(x: Tensor, *, mode: str, widths: Shape) -> TensorMeta:
    format = CONTIGUOUS if mode == "circular" else image_format(x, len(widths) // 2)
    return contiguous_like(x, _grown(x, widths, 1), format=format)


def _grown(x: Tensor, widths: Shape, sign: int) -> list[int]:
    shape = list(x._desc.shape)
    for dim, (before, after) in _widths(x, widths).items():
        shape[dim] += sign * (before + after)
    return shape


def _sources(x: Tensor, size: int, mode: str, before: int, after: int) -> Tensor:
    meta = contiguous_like(x, (size,), dtypes.int64)
    sources: Tensor = _padding_sources(meta=meta, mode=mode, before=before, after=after)
    return sources


@decomposition(
    lambda grad, mode, widths: contiguous_like(
        grad, _grown(grad, widths, -1), format=suggest_memory_format(grad)
    )
)
def _edge_pad_backward(grad: Tensor, *, mode: str, widths: Shape) -> Tensor:
    """Adds the gradient of each position to that of the element which it repeats."""
    for dim, (before, after) in _widths(grad, widths).items():
        size = grad.shape[dim]
        zeros = grad.new_zeros(replace_dim(grad.shape, dim, size - before - after))
        grad = zeros.index_add(dim, _sources(grad, size, mode, before, after), grad)
    return grad


@decomposition(
    _edge_padded_meta,
    x=lambda grad, mode, widths: _edge_pad_backward(grad, mode=mode, widths=widths),
)
def _edge_pad(x: Tensor, *, mode: str, widths: Shape) -> Tensor:
    """Pads `x` with its own elements, a dim at a time."""
    padded = x
    for dim, (before, after) in _widths(x, widths).items():
        sources = _sources(x, before + x.shape[dim] + after, mode, before, after)
        padded = select_spatial(padded, dim, sources)
    return in_format(
        padded, CONTIGUOUS if mode == "circular" else image_format(x, len(widths) // 2)
    )


def _widths(x: Tensor, pad: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Returns the widths before and after each dim that is padded."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise RuntimeError(
            f"the length of pad must be even, and at most twice the {x.ndim} dims of input, "
            f"but is {len(pad)}"
        )
    return {x.ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}


def _check_widths(mode: str, size: int, before: int, after: int) -> None:
    if mode == "circular":
        if max(before, after, 0) > size + min(before, 0) + min(after, 0):
            raise RuntimeError(f"the padding ({before}, {after}) wraps size {size} more than once")
    elif mode == "reflect" and max(before, after) >= size:
        raise RuntimeError(
            f"the padding ({before}, {after}) must be less than the size {size} that it reflects"
        )
    elif size + before + after < 1:
        raise RuntimeError(f"padding by {before} and {after} leaves nothing of size {size}")


def _reflected(size: int, before: int, after: int) -> Array:
    last = size - 1
    return np.asarray(last - np.abs(last - np.abs(np.arange(-before, size + after))))


def _replicated(size: int, before: int, after: int) -> Array:
    return np.arange(-before, size + after).clip(0, size - 1)


def _wrapped(size: int, before: int, after: int) -> Array:
    """Returns the sources of circular padding, which crops first and wraps what is left."""
    start = max(-before, 0)
    kept = size - start - max(-after, 0)
    return start + np.arange(-max(before, 0), kept + max(after, 0)) % max(kept, 1)


_SOURCES = {"reflect": _reflected, "replicate": _replicated, "circular": _wrapped}


@tabulated
def _padding_sources(*, meta: TensorMeta, mode: str, before: int, after: int) -> Tensor:
    """Returns the index of the input that each position of a padded dim copies."""
    size = meta.shape[0] - before - after
    return lazy_table(partial(_SOURCES[mode], size, before, after), meta)


@op()
def constant_pad_nd(input: Tensor, pad: Sequence[int], value: Number = 0) -> Tensor:
    """Pads any number of the last dims with a constant."""
    kept, starts, shape = input, [0] * input.ndim, list(input.shape)
    for dim, (before, after) in _widths(input, pad).items():
        size = shape[dim] + min(before, 0) + min(after, 0)
        if size < 0:
            raise RuntimeError(
                f"the padding ({before}, {after}) crops more than the size {shape[dim]}"
            )
        if size < shape[dim]:
            kept = kept.narrow(dim, max(-before, 0), size)
        starts[dim], shape[dim] = max(before, 0), before + shape[dim] + after
    if max(pad, default=0) <= 0:
        return kept.clone()
    is_last = suggest_memory_format(input) is not CONTIGUOUS
    filler = checked_constant(value, input.dtype)
    padded: Tensor = _constant_pad(
        kept, filler, starts=tuple(starts), shape=tuple(shape), channels_last=is_last
    )
    return padded


def _format(x: Tensor, channels_last: bool) -> memory_format:
    return CHANNELS_LAST[x.ndim] if channels_last else CONTIGUOUS


def _inside(padded: Tensor, starts: Shape, shape: Shape) -> Tensor:
    for dim, size in enumerate(shape):
        if size != padded.shape[dim]:
            padded = padded.narrow(dim, starts[dim], size)
    return padded


def _constant_pad_gradient(
    grad: Tensor, x_meta: TensorMeta, starts: Shape, channels_last: bool
) -> Tensor:
    return _inside(grad, starts, x_meta.shape).clone(memory_format=_format(grad, channels_last))


@decomposition(
    lambda x, value, starts, shape, channels_last: contiguous_like(
        x, shape, format=_format(x, channels_last)
    ),
    x=_constant_pad_gradient,
)
def _constant_pad(
    x: Tensor, value: Tensor, *, starts: Shape, shape: Shape, channels_last: bool
) -> Tensor:
    """Returns a tensor of `shape` that holds `x` from `starts` on, and `value` everywhere else."""
    padded = copy(contiguous_like(x, shape, format=_format(x, channels_last)), value)
    _inside(padded, starts, x.shape).copy_(x)
    return padded
