"""Helpers for ops on images, which are (batch, channels, *size) with one to three sizes."""

from __future__ import annotations

from collections.abc import Callable

from refflow.core.dispatch.primitive import Body, Decomposition, copy, decomposition, uninitialised
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import META
from refflow.core.tensor.metadata import TensorMeta, memory_format
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import from_array
from refflow.ops.creation.ranges import arange
from refflow.ops.indexing.primitives import index_read
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.result_meta import (
    CONTIGUOUS,
    contiguous_like,
    dense_like,
    suggest_memory_format,
)
from refflow.ops.shape.joining import cat


def check_image(x: Tensor, rank: int, too_few: type[Exception] = RuntimeError) -> None:
    """Checks an image whose batch dim is optional. `too_few` is the error for too few dims."""
    if x.ndim not in (rank + 1, rank + 2) or 0 in x._desc.shape[-rank - 1 :]:
        raise (too_few if x.ndim <= rank else RuntimeError)(
            f"input must have {rank + 1} or {rank + 2} dims, of which only a batch may be empty, "
            f"not {tuple(x.shape)}"
        )


def image_format(x: Tensor, rank: int) -> memory_format:
    """Returns the memory format of an image. Only a batched one can be channels-last."""
    return suggest_memory_format(x) if x.ndim == rank + 2 else CONTIGUOUS


def in_format(y: Tensor, format: memory_format = CONTIGUOUS) -> Tensor:
    """Returns `y` with exactly the strides of a format, including those of dims of size 1."""
    wanted = dense_like(y, format=format)
    return y if y.stride() == wanted.strides else copy(wanted, y)


def table(values: Array, x: Tensor | TensorMeta) -> Tensor:
    """Converts an array that depends only on shapes to a tensor on the device of `x`."""
    return from_array(values).to(x.device)


def lazy_table(make: Callable[[], Array], meta: TensorMeta) -> Tensor:
    """Builds a `table`, except on the `meta` device, where it must not take memory."""
    if meta.device is META:
        return uninitialised(meta)
    return table(make(), meta).to(meta.dtype)


def positions(count: int, x: Tensor | TensorMeta) -> Tensor:
    """Returns the integers from 0 to `count - 1`, on the device of `x`."""
    return arange(count, device=x.device)


def tabulated(formula: Body) -> Decomposition:
    """Declares a table that a backend may compute with one kernel, from the attributes alone.

    The first attribute is the table's `meta`.
    """
    return decomposition(lambda meta, **_: meta, gradients=lambda: ())(formula)


def select_spatial(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Applies `index_select` along a spatial dim, and keeps a channels-last format."""
    dim %= x.ndim
    if dim >= 2 and suggest_memory_format(x) is not CONTIGUOUS:
        return x.movedim(1, -1).index_select(dim - 1, index).movedim(-1, 1)
    result = contiguous_like(x, replace_dim(x._desc.shape, dim, index.shape[0]))
    return index_read(result, x, [index], first=dim, wraps=False)


def along(dim: int, values: Tensor) -> Tensor:
    """Views `values` so that its last dim broadcasts along a negative `dim`."""
    return values.view(*values.shape, *[1] * (-1 - dim))


def append_zero_slice(x: Tensor, dim: int) -> Tensor:
    """Appends a slice of zeros to `x`, which short windows can index for their missing taps.

    A weight of 0 would not work instead, because it turns an infinity into NaN.
    """
    return cat([x, x.new_zeros(replace_dim(x.shape, dim % x.ndim, 1))], dim)
