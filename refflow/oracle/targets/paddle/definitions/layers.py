"""Definitions of Paddle's layers: products, attention, padding, windows and normalization."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import refflow
from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.oracle.case import Input
from refflow.oracle.cases.inputs import Draw, given
from refflow.oracle.targets.paddle.definitions.registry import (
    F,
    below,
    defines,
    fractions,
    ints,
    require,
)


@defines("matmul")
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


@defines(f"{F}linear incubate.nn.functional.fused_linear")
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, transpose_weight: bool = False
) -> Tensor:
    return functional.linear(x, weight if transpose_weight else weight.T, bias)


@defines("einsum")
def einsum(equation: str, *operands: Tensor) -> Tensor:
    return refflow.einsum(equation, *operands)


def _mask(draw: Draw, shape: tuple[int, ...], arguments: Mapping[str, Any]) -> Input:
    """Every query sees the first key, since attention to nothing is not defined."""
    x = draw(*shape)
    return given(x.base | (np.arange(shape[-1]) == 0), "bool") if x.dtype == "bool" else x


@defines(f"{F}scaled_dot_product_attention", attn_mask=_mask)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: str | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Tensor:
    """Paddle puts the sequence before the heads."""
    require(not (dropout_p and training), "dropout")
    require(not is_causal or query.shape[-3] == key.shape[-3], "a causal mask that is not square")
    q, k, v = (x.transpose(-3, -2) for x in (query, key, value))
    output = functional.scaled_dot_product_attention(
        q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return output.transpose(-3, -2)


@defines(f"{F}flash_attention.flash_attention", f"{F}scaled_dot_product_attention")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    training: bool = True,
) -> tuple[Tensor, None]:
    require(not return_softmax, "return_softmax")
    return attention(query, key, value, None, dropout, causal, training), None


def _channels_first(x: Tensor, data_format: str | None) -> Tensor:
    return x.movedim(-1, 1) if data_format and data_format.endswith("C") else x


def _restored(x: Tensor, data_format: str | None) -> Tensor:
    return x.movedim(1, -1) if data_format and data_format.endswith("C") else x


def _from_last_dim(pairs: list[tuple[int, int]]) -> list[int]:
    return [size for pair in reversed(pairs) for size in pair]


@defines(f"{F}pad")
def pad(
    x: Tensor,
    pad: Any,
    mode: str = "constant",
    value: float = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
) -> Tensor:
    """Sizes for every dim start at the first dim. Fewer are for the spatial dims, from the last."""
    sizes, fill = ints(pad), value if mode == "constant" else None
    if mode == "constant" and len(sizes) == 2 * x.ndim:
        pairs = list(zip(sizes[::2], sizes[1::2], strict=True))
        return functional.pad(x, _from_last_dim(pairs) if pad_from_left_axis else sizes, mode, fill)
    if len(sizes) != 2 * (x.ndim - 2):
        data_format = None
    return _restored(
        functional.pad(_channels_first(x, data_format), sizes, mode, fill), data_format
    )


@defines(f"{F}zeropad2d", f"{F}pad")
def zeropad2d(x: Tensor, padding: Any, data_format: str = "NCHW") -> Tensor:
    return pad(x, padding, data_format=data_format)


def _padding(
    padding: Any, sizes: tuple[int, ...], spans: list[int], strides: list[int]
) -> list[tuple[int, int]]:
    """Returns the padding before and after each spatial dim, from any of Paddle's forms."""
    if isinstance(padding, str):
        totals = [
            max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            for size, span, stride in zip(sizes, spans, strides, strict=True)
        ]
        is_same = {"same": True, "valid": False}[padding.lower()]
        return [(total // 2, total - total // 2) if is_same else (0, 0) for total in totals]
    flat = ints(padding, len(sizes))
    if len(flat) == len(sizes):
        return [(each, each) for each in flat]
    return list(zip(flat[::2], flat[1::2], strict=True))


@defines(f"{F}conv1d", "conv1d")
@defines(f"{F}conv2d", "conv2d")
@defines(f"{F}conv3d", "conv3d")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str | None = None,
) -> Tensor:
    x, rank = _channels_first(x, data_format), weight.ndim - 2
    strides, dilations = ints(stride, rank), ints(dilation, rank)
    require(not isinstance(padding, str) or max(dilations) == 1, "named padding with a dilation")
    if isinstance(padding, list | tuple) and isinstance(padding[0], list | tuple):
        first = 1 if data_format and data_format.endswith("C") else 2
        padding = [size for pair in padding[first : first + rank] for size in pair]
    pairs = _padding(padding, x.shape[2:], list(weight.shape[2:]), strides)
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[rank - 1]
    y = convolve(
        functional.pad(x, _from_last_dim(pairs)), weight, bias, strides, 0, dilations, groups
    )
    return _restored(y, data_format)


def _window(x: Tensor, kernel_size: Any, stride: Any, padding: Any) -> tuple[list[int], ...]:
    """Returns a pooling's kernel, its strides, and its padding in the order of PyTorch's `pad`."""
    kernel = ints(kernel_size, x.ndim - 2)
    strides = kernel if stride is None else ints(stride, x.ndim - 2)
    return kernel, strides, _from_last_dim(_padding(padding, x.shape[2:], kernel, strides))


@defines(f"{F}max_pool1d")
@defines(f"{F}max_pool2d")
@defines(f"{F}max_pool3d")
def max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str | None = None,
) -> Tensor:
    require(not return_mask and not ceil_mode, "return_mask or ceil_mode")
    x = _channels_first(x, data_format)
    kernel, strides, sizes = _window(x, kernel_size, stride, padding)
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return _restored(pool(functional.pad(x, sizes, value=-math.inf), kernel, strides), data_format)


@defines(f"{F}avg_pool2d")
@defines(f"{F}avg_pool3d")
def average_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    require(not ceil_mode and divisor_override is None, "ceil_mode or divisor_override")
    x = _channels_first(x, data_format)
    kernel, strides, sizes = _window(x, kernel_size, stride, padding)
    pool = getattr(functional, f"avg_pool{x.ndim - 2}d")
    y = pool(functional.pad(x, sizes), kernel, strides)
    if exclusive and any(sizes):
        y = y / pool(functional.pad(refflow.ones_like(x), sizes), kernel, strides)
    return _restored(y, data_format)


@defines(f"{F}adaptive_avg_pool2d")
@defines(f"{F}adaptive_avg_pool3d")
def adaptive_average_pool(x: Tensor, output_size: Any, data_format: str | None = None) -> Tensor:
    pool = getattr(functional, f"adaptive_avg_pool{x.ndim - 2}d")
    return _restored(pool(_channels_first(x, data_format), output_size), data_format)


@defines(f"{F}batch_norm", running_var=fractions)
def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
) -> Tensor:
    """Only the output is judged, and not the update of the running statistics."""
    is_training = training if use_global_stats is None else not use_global_stats
    mean, var = (None, None) if is_training else (running_mean, running_var)
    x = x if x.ndim == 2 else _channels_first(x, data_format)
    y = functional.batch_norm(x, mean, var, weight, bias, is_training, eps=epsilon)
    return _restored(y, data_format)


@defines(f"{F}layer_norm")
def layer_norm(
    x: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """The weight and the bias may be flat."""
    shape = ints(normalized_shape)
    weight, bias = (None if each is None else each.reshape(shape) for each in (weight, bias))
    return functional.layer_norm(x, shape, weight, bias, epsilon)


@defines(f"{F}group_norm")
def group_norm(
    x: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    y = functional.group_norm(_channels_first(x, data_format), num_groups, weight, bias, epsilon)
    return _restored(y, data_format)


@defines(f"{F}embedding", x=below(lambda given: given["weight"].shape[0]))
def embedding(
    x: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    sparse: bool = False,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """The padding index gives zeros, whatever its row holds."""
    require(max_norm is None and not sparse, "max_norm or sparse gradients")
    rows = functional.embedding(x, weight, scale_grad_by_freq=scale_grad_by_freq)
    if padding_idx is None:
        return rows
    return rows.masked_fill((x == padding_idx % len(weight)).unsqueeze(-1), 0)


@defines(f"{F}dropout", "clone")
def dropout(
    x: Tensor,
    p: float = 0.5,
    axis: Any = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
) -> Tensor:
    require(not (p and training) and not inplace, "random draws or inplace")
    return x * (1 - p) if mode == "downscale_in_infer" else x.clone()


@defines(f"{F}hardsigmoid")
def hardsigmoid(x: Tensor, slope: float = 0.1666667, offset: float = 0.5) -> Tensor:
    return (x * slope + offset).clamp(0, 1)


@defines(f"{F}swiglu incubate.nn.functional.swiglu", f"{F}glu")
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    gate, up = x.chunk(2, -1) if y is None else (x, y)
    return functional.silu(gate) * up
