"""Copies that join tensors or reorder their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from refflow.core.arguments import Ints
from refflow.core.call import layouts_of
from refflow.core.layout import Layout, Shape
from refflow.core.op import Out, op
from refflow.core.primitive import Kind, primitive
from refflow.core.promotion import common_dtype
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.dims import replaced, same_except, spread, wrap_dim, wrap_dims
from refflow.ops.rules.layouts import CONTIGUOUS, apparent_format, destination, fresh, like
from refflow.ops.rules.operands import to_dtype


@op(out=Out.DISJOINT, aliases=["concat", "concatenate"])
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Joins tensors along a dim that they have. They promote; shape (0,) is skipped."""
    if not tensors:
        raise ValueError("tensors must be a non-empty sequence")
    layouts, dtype = layouts_of(tensors), common_dtype(tuple(tensors))
    first = 0
    while first < len(layouts) - 1 and layouts[first].shape == (0,):
        first += 1
    model, shape = tensors[first], layouts[first].shape
    dim = 0 if shape == (0,) else wrap_dim(dim, model)
    parts, length, format = list(tensors), 0, apparent_format(model)
    for at, x in enumerate(tensors):
        own = layouts[at].shape
        if not own or not shape:
            raise RuntimeError("a 0-d tensor has no dim to be joined along; use stack")
        if format is not CONTIGUOUS and apparent_format(x) is not format:
            format = CONTIGUOUS
        if own == (0,):
            x = x.view(own := replaced(shape, dim, 0))
        if not same_except(own, shape, dim):
            raise RuntimeError(
                f"sizes must match except in dim {dim}, but tensor {at} has shape {own} and an "
                f"earlier one {shape}"
            )
        parts[at] = to_dtype(x, dtype)
        length += own[dim]
    result = fresh(model, replaced(shape, dim, length), dtype, format)
    return _cat(destination(result, out), parts, dim=dim)


def _cat_gradient(grad: Tensor, xs_layout: Sequence[Layout], dim: int) -> list[Tensor]:
    sizes = [x.shape[dim] for x in xs_layout]
    starts = itertools.accumulate(sizes, initial=0)
    return [grad.narrow(dim, start, size) for size, start in zip(sizes, starts, strict=False)]


@primitive(Kind.MOVES, xs=_cat_gradient)
def _cat(xs: list[Array], *, dim: int) -> Array:
    return np.concatenate(xs, dim)


@op(out=Out.DISJOINT)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new dim. They promote."""
    shapes = list(dict.fromkeys([x._layout.shape for x in tensors]))
    if len(shapes) != 1:
        raise RuntimeError(f"needs a non-empty list of tensors of equal size, not {shapes}")
    shape, dim = shapes[0], wrap_dim(dim, tensors[0], 1)
    if dim == len(shape):
        return cat([x.unsqueeze(dim) for x in tensors], dim)
    # Joining along the dim that is there, and then splitting it, keeps a channels-last order.
    return cat(tensors, dim).view(replaced(shape, dim, len(tensors), shape[dim]))


@op(method=True)
def flip(input: Tensor, *dims: Ints) -> Tensor:
    """Reverses some dims. It copies, since strides cannot be negative."""
    return _flip(like(input), input, dims=wrap_dims(spread(dims), input))


@primitive(Kind.MOVES, x=lambda grad, dims: grad.flip(dims))
def _flip(x: Array, *, dims: Shape) -> Array:
    return np.flip(x, dims)


@op("Tensor.")
def __reversed__(self: Tensor) -> Tensor:
    """`reversed(x)` is a tensor with dim 0 flipped, not an iterator."""
    return self.flip(0) if self.ndim else self


@op("Tensor.")
def repeat(self: Tensor, *repeats: Ints) -> Tensor:
    """Copies side by side, so many along each dim. Dims may be added in front."""
    times = spread(repeats)
    if len(times) < self.ndim or min(times, default=0) < 0:
        raise RuntimeError(f"repeats {times} needs a count for each dim of {tuple(self.shape)}")
    pairs = list(zip(times, (1,) * (len(times) - self.ndim) + self.shape, strict=True))
    tiles = self.reshape([n for _, size in pairs for n in (1, size)])
    tiles = tiles.expand([n for pair in pairs for n in pair]).clone(memory_format=CONTIGUOUS)
    return tiles.view([math.prod(pair) for pair in pairs])
