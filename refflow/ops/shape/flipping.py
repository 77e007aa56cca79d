"""Copies that reverse, rotate or roll the elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import as_tuple, parse_varargs, wrap_dims
from refflow.ops.rules.result_meta import CONTIGUOUS, dense_like
from refflow.ops.shape.joining import cat


@op(method=True)
def flip(input: Tensor, *dims: Ints) -> Tensor:
    """Reverses the order of the elements along `dims`.

    The result is a copy, because strides cannot be negative.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.flip(1)
    tensor([[2, 1],
            [4, 3]])
    """
    return _flip(dense_like(input), input, dims=wrap_dims(parse_varargs(dims), input))


@primitive(Rounding.EXACT, linear_in=["x"], x=lambda grad, dims: grad.flip(dims))
def _flip(x: Array, *, dims: Shape) -> Array:
    return np.flip(x, dims)


@op("Tensor.")
def __reversed__(self: Tensor) -> Tensor:
    """Flips dim 0. So `reversed(x)` is a tensor, not an iterator."""
    return self.flip(0) if self.ndim else self


@op(method=True)
def roll(input: Tensor, shifts: Ints, dims: Ints | None = ()) -> Tensor:
    """Shifts the elements along `dims`, and wraps around those that pass the end.

    Without `dims`, the tensor is rolled as if it were flattened.

    >>> refflow.arange(4).roll(1)
    tensor([3, 0, 1, 2])
    """
    amounts, along = as_tuple(shifts), () if dims is None else as_tuple(dims)
    if not amounts or len(amounts) != max(len(along), 1):
        raise RuntimeError(f"shifts {amounts} and dims {along} must align")
    if not along:
        return roll(input.flatten(), amounts, 0).view(input.shape)
    if not input.numel():
        return input.clone()
    for amount, dim in zip(amounts, along, strict=True):
        size = input.size(dim)
        stay = size - amount % size
        input = cat([input.narrow(dim, stay, size - stay), input.narrow(dim, 0, stay)], dim)
    return input


@op(method=True)
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Rotates by `k` quarter turns, from the first of `dims` towards the second."""
    rank = input.ndim
    if (
        len(dims) != 2
        or not all(-rank <= d < rank for d in dims)
        or (dims[0] - dims[1]) % rank == 0
    ):
        raise RuntimeError(f"dims {tuple(dims)} are not two dims of shape {tuple(input.shape)}")
    if k % 4 == 0:
        return input.clone(memory_format=CONTIGUOUS)
    return input.flip(dims) if k % 4 == 2 else input.flip(dims[k % 4 == 1]).transpose(*dims)


def _flipped(input: Tensor, dim: int) -> Tensor:
    if input.ndim <= dim:
        raise RuntimeError(f"input needs at least {dim + 1} dims, not shape {tuple(input.shape)}")
    return input.flip(dim)


@op(method=True)
def flipud(input: Tensor) -> Tensor:
    """Reverses the order of the rows (dim 0)."""
    return _flipped(input, 0)


@op(method=True)
def fliplr(input: Tensor) -> Tensor:
    """Reverses the order of the columns (dim 1)."""
    return _flipped(input, 1)
