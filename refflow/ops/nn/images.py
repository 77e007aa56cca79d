"""What the ops on images share. An image is (batch, channels, *size), with one to three sizes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from refflow.core.dispatch.primitive import Body, Decomposition, copy, decomposition, uninitialised
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import META
from refflow.core.tensor.metadata import TensorMeta, dense, memory_format
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import from_array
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
    """For the ops whose batch is optional. They differ in their error for `too_few` dims."""
    if x.ndim not in (rank + 1, rank + 2) or 0 in x._meta.shape[-rank - 1 :]:
        raise (too_few if x.ndim <= rank else RuntimeError)(
            f"input must have {rank + 1} or {rank + 2} dims, of which only a batch may be empty, "
            f"not {tuple(x.shape)}"
        )


def image_format(x: Tensor, rank: int) -> memory_format:
    """Only a batch can be channels-last."""
    return suggest_memory_format(x) if x.ndim == rank + 2 else CONTIGUOUS


def in_format(y: Tensor, format: memory_format = CONTIGUOUS) -> Tensor:
    """`y` with exactly the strides of that format, those of dims of size 1 included."""
    wanted = dense_like(y, format=format)
    return y if y.stride() == wanted.strides else copy(wanted, y)


def table(values: Array, x: Tensor | TensorMeta) -> Tensor:
    """Numbers that follow from shapes alone, as a tensor on the device of `x`."""
    return from_array(values).to(x.device)


def lazy_table(make: Callable[[], Array], meta: TensorMeta) -> Tensor:
    """A `table` that grows with the shapes. The `meta` device must not take that memory."""
    if meta.device is META:
        return uninitialised(meta)
    return table(make(), meta).to(meta.dtype)


def positions(count: int, x: Tensor | TensorMeta) -> Tensor:
    """The table of 0 to `count - 1`."""
    return lazy_table(lambda: np.arange(count), dense((count,), dtypes.int64, x.device))


def tabulated(formula: Body) -> Decomposition:
    """Declares a table that a backend may fill with one kernel, from the attributes alone.

    The first attribute is the table's `meta`.
    """
    return decomposition(lambda meta, **_: meta, gradients=lambda: ())(formula)


def picked(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select` along a spatial dim, which leaves the channels last if they are."""
    dim %= x.ndim
    if dim >= 2 and suggest_memory_format(x) is not CONTIGUOUS:
        return x.movedim(1, -1).index_select(dim - 1, index).movedim(-1, 1)
    result = contiguous_like(x, replace_dim(x._meta.shape, dim, len(index)))
    return index_read(result, x, [index], first=dim, wraps=False)


def along(dim: int, values: Tensor) -> Tensor:
    """`values`, shaped so that its last dim broadcasts along a negative `dim`."""
    return values.view(*values.shape, *[1] * (-1 - dim))


def with_blank(x: Tensor, dim: int) -> Tensor:
    """`x` and then a slice of zeros, to which a window that is shorter than the rest can point.

    A weight of 0 would not do, since it makes NaN of an infinity.
    """
    return cat([x, x.new_zeros(replace_dim(x.shape, dim % x.ndim, 1))], dim)
