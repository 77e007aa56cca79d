"""Weighted sums and window sums, which resizing and average pooling are built on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.kernels import widened_for
from refflow.ops.rules.windows import Window


def _resized(x: Tensor, shape: Shape, dtype: dtypes.dtype | None = None) -> TensorMeta:
    """Describes a result in the memory order of `x`, so that a channels-last image stays so."""
    own = x._desc
    order = own.memory_order if own.is_dense and not own.is_row_major else None
    return dense(shape, dtype or x.dtype, x.device, order)


def resized_along(x: Tensor, dim: int, size: int) -> TensorMeta:
    return _resized(x, replace_dim(x._desc.shape, dim, size))


def resample(x: Tensor, dim: int, sources: Tensor, weights: Tensor) -> Tensor:
    """Computes slice `i` along `dim` as `Σ weights[i, tap] · x[sources[i, tap]]`.

    A source equal to the size of that dim marks an unused tap. A weight of 0 would not work
    instead, because it turns an infinity into NaN.
    """
    dim %= x.ndim
    return _resample(resized_along(x, dim, sources.shape[0]), x, sources, weights, dim=dim)


def resample_transposed(y: Tensor, dim: int, sources: Tensor, weights: Tensor, size: int) -> Tensor:
    """Applies the transpose of `resample`, for an input that had `size` slices."""
    return _resample_backward(resized_along(y, dim, size), y, sources, weights, dim=dim, size=size)


def _taps(sources: Array, weights: Array, size: int, rank: int) -> Iterator[tuple[Any, ...]]:
    """Yields, for each tap, the outputs that use it, their inputs, and broadcastable weights."""
    for inputs, shares in zip(sources.T, weights.T, strict=True):
        (outputs,) = np.nonzero(inputs < size)
        yield outputs, inputs[outputs], shares[outputs].reshape(-1, *[1] * (rank - 1))


@primitive(
    Rounding.SUM,
    x=lambda grad, sources, weights, x_meta, dim: resample_transposed(
        grad, dim, sources, weights, x_meta.shape[dim]
    ),
)
def _resample(x: Array, sources: Array, weights: Array, *, dim: int) -> Array:
    x = np.moveaxis(x, dim, 0)
    y = np.zeros((len(sources), *x.shape[1:]), x.dtype)
    for outputs, inputs, shares in _taps(sources, weights, len(x), x.ndim):
        y[outputs] += shares * x[inputs]
    return np.moveaxis(y, 0, dim)


@primitive(
    Rounding.SUM, y=lambda grad, sources, weights, dim: resample(grad, dim, sources, weights)
)
def _resample_backward(y: Array, sources: Array, weights: Array, *, dim: int, size: int) -> Array:
    y = np.moveaxis(y, dim, 0)
    x = np.zeros((size, *y.shape[1:]), y.dtype)
    for outputs, inputs, shares in _taps(sources, weights, size, y.ndim):
        np.add.at(x, inputs, shares * y[outputs])
    return np.moveaxis(x, 0, dim)


def window_sum(x: Tensor, window: Window) -> Tensor:
    """Sums each window over the last dims, with zeros around the image.

    The sums of 16-bit floats are float32.
    """
    x, rank, shape = widened_for(_window_sum, x), len(window.kernel), x._desc.shape
    result = _resized(x, shape[:-rank] + window.output(shape[-rank:]), dtypes.accumulator(x.dtype))
    return _window_sum(result, x, window=window)


def _window_sum_gradient(grad: Tensor, x_meta: TensorMeta, window: Window) -> Tensor:
    return _window_sum_backward(
        _resized(grad, x_meta.shape), grad, window=window, shape=x_meta.shape
    )


@primitive(Rounding.SUM, piecewise_linear=True, x=_window_sum_gradient)
def _window_sum(x: Array, *, window: Window) -> Array:
    return window.over(x).sum(tuple(range(-len(window.kernel), 0)))


@primitive(Rounding.SUM, y=lambda grad, window: window_sum(grad, window))
def _window_sum_backward(y: Array, *, window: Window, shape: Shape) -> Array:
    rank = len(window.kernel)
    windows = np.broadcast_to(y[..., *[None] * rank], (*y.shape, *window.kernel))
    return window.add_up(windows, shape[-rank:])
