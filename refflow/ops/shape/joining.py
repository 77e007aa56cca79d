"""Copies that join several tensors into one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.promotion import common_dtype
from refflow.core.tensor.storage import Array
from refflow.ops.rules.batching import ALONG_DIMS
from refflow.ops.rules.dims import replace_dim, same_except, wrap_dim
from refflow.ops.rules.operands import to_dtype
from refflow.ops.rules.result_meta import (
    CONTIGUOUS,
    contiguous_like,
    destination,
    suggest_memory_format,
)
from refflow.ops.shape.broadcasting import atleast_1d, atleast_2d, atleast_3d
from refflow.ops.shape.views import insert_dim, view_dense


@op(out=Out.DISJOINT, aliases=["concat", "concatenate"])
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Concatenates tensors along an existing dim.

    Dtypes are promoted, and a tensor of shape (0,) is skipped.

    >>> refflow.cat([refflow.tensor([1, 2]), refflow.tensor([3])])
    tensor([1, 2, 3])
    """
    return _concatenate(tensors, dim, out)


def _concatenate(tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> Tensor:
    if not tensors:
        raise ValueError("tensors must be a non-empty sequence")
    model, dtype = tensors[0], common_dtype(tuple(tensors))
    if model._desc.shape == (0,):
        model = next((x for x in tensors if x._desc.shape != (0,)), model)
    shape = model._desc.shape
    dim = 0 if shape == (0,) else wrap_dim(dim, model)
    parts: list[Tensor] = []
    length, format = 0, suggest_memory_format(model)
    for x in tensors:
        meta = x._desc
        own = meta.shape
        if not own or not shape:
            raise RuntimeError("a 0-d tensor has no dim to be joined along; use stack")
        if format is not CONTIGUOUS and suggest_memory_format(x) is not format:
            format = CONTIGUOUS
        if not meta.numel and own == (0,):
            x = x.view(own := replace_dim(shape, dim, 0))
        if not same_except(own, shape, dim):
            raise RuntimeError(
                f"sizes must match except in dim {dim}, but tensor {len(parts)} has shape {own} "
                f"and an earlier one {shape}"
            )
        parts.append(to_dtype(x, dtype))
        length += own[dim]
    result = contiguous_like(model, replace_dim(shape, dim, length), dtype, format)
    return _cat(destination(result, out), parts, dim=dim)


def _cat_gradient(grad: Tensor, xs_meta: Sequence[TensorMeta], dim: int) -> list[Tensor]:
    sizes = [x.shape[dim] for x in xs_meta]
    starts = itertools.accumulate(sizes, initial=0)
    return [grad.narrow(dim, start, size) for size, start in zip(sizes, starts, strict=False)]


@primitive(Rounding.EXACT, linear_in=["xs"], xs=_cat_gradient)
def _cat(xs: list[Array], *, dim: int) -> Array:
    return np.concatenate(xs, dim)


ALONG_DIMS.add(_cat)


@op(out=Out.DISJOINT)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Stacks tensors of the same shape along a new dim. Dtypes are promoted.

    >>> refflow.stack([refflow.tensor([1, 2]), refflow.tensor([3, 4])], dim=1)
    tensor([[1, 3],
            [2, 4]])
    """
    shapes = [x._desc.shape for x in tensors]
    if not shapes or shapes.count(shapes[0]) != len(shapes):
        found = list(dict.fromkeys(shapes))
        raise RuntimeError(f"needs a non-empty list of tensors of equal size, not {found}")
    shape, dim = shapes[0], wrap_dim(dim, tensors[0], 1)
    if dim == len(shape):
        return _concatenate([insert_dim(x, dim) for x in tensors], dim, None)
    # Concatenating along the existing dim and then splitting it keeps a channels-last order.
    joined = _concatenate(tensors, dim, None)
    shape = replace_dim(shape, dim, len(tensors), shape[dim])
    return view_dense(joined, shape) if joined._desc.is_row_major else joined.view(shape)


def _non_empty(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not tensors:
        raise RuntimeError("tensors must be a non-empty sequence")
    return tensors


@op(out=True)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates along dim 1, or along dim 0 for vectors."""
    return cat(atleast_1d(_non_empty(tensors)), int(tensors[0].ndim > 1))


@op(out=True, aliases=["row_stack"])
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates along dim 0. A vector counts as one row."""
    return cat(atleast_2d(_non_empty(tensors)), 0)


@op(out=True)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates along dim 2, after applying `atleast_3d`."""
    return cat(atleast_3d(_non_empty(tensors)), 2)


@op(out=True)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates along dim 1. A vector counts as one column."""
    return hstack([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors])
