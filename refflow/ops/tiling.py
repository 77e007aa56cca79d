"""Copies that stack, repeat or rotate tensors."""

from __future__ import annotations

from collections.abc import Sequence

from refflow.core import dtypes
from refflow.core.arguments import Ints
from refflow.core.op import op
from refflow.core.tensor import Tensor
from refflow.ops.creation import arange
from refflow.ops.joining import cat
from refflow.ops.rules.dims import as_tuple, replaced, spread, wrap_dim
from refflow.ops.rules.layouts import CONTIGUOUS
from refflow.ops.searching import searchsorted
from refflow.ops.shaping import atleast_1d, atleast_2d, atleast_3d


def _some(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not tensors:
        raise RuntimeError("tensors must be a non-empty sequence")
    return tensors


@op(out=True)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` of the columns, or of vectors end to end."""
    return cat(atleast_1d(_some(tensors)), int(tensors[0].ndim > 1))


@op(out=True, aliases=["row_stack"])
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` of the rows. A vector is one row."""
    return cat(atleast_2d(_some(tensors)), 0)


@op(out=True)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` along dim 2, after `atleast_3d`."""
    return cat(atleast_3d(_some(tensors)), 2)


@op(out=True)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` of the columns. A vector is one column."""
    return hstack([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors])


@op(method=True)
def tile(input: Tensor, *dims: Ints) -> Tensor:
    """`repeat`, where counts that are left out in front are 1."""
    counts = spread(dims)
    return input.repeat((1,) * (input.ndim - len(counts)) + counts)


@op(method=True)
def repeat_interleave(
    input: Tensor | None = None,
    repeats: Tensor | int | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Each slice along `dim`, or each element, `repeats` times in a row, or each its own number.

    Alone, `input` holds those numbers, and what is repeated is 0, 1, 2 and so on.
    """
    if input is None or repeats is None:
        counts = repeats if input is None else input
        if not isinstance(counts, Tensor):
            raise TypeError("needs an input and repeats, or a tensor of repeats alone")
        return _owners(counts, output_size).to(counts.dtype)
    x, dim = (input.flatten(), 0) if dim is None else (input, wrap_dim(dim, input))
    if not x.ndim:
        raise IndexError("a 0-d tensor has no dim to repeat along")
    if isinstance(repeats, Tensor):
        if repeats.ndim > 1 or repeats.numel() not in (1, x.shape[dim]):
            raise RuntimeError(
                f"repeats must have size 1 or the size {x.shape[dim]} of dim {dim}, "
                f"not shape {tuple(repeats.shape)}"
            )
        return x.index_select(dim, _owners(repeats.expand(x.shape[dim]), output_size))
    _check_total(repeats, repeats * x.shape[dim], output_size)
    copies = x.unsqueeze(dim + 1).expand(replaced(x.shape, dim, x.shape[dim], repeats))
    return copies.clone(memory_format=CONTIGUOUS).flatten(dim, dim + 1)


def _check_total(least: int, total: int, output_size: int | None) -> None:
    if least < 0:
        raise RuntimeError(f"repeats must not be negative, but one is {least}")
    if output_size not in (None, total):
        raise RuntimeError(f"output_size is {output_size}, but the repeats add up to {total}")


def _owners(repeats: Tensor, output_size: int | None) -> Tensor:
    """For each place in the result, which slice fills it."""
    if repeats.ndim != 1 or repeats.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(f"repeats must be an int32 or int64 vector, not {repeats!r}")
    total = int(repeats.sum())
    _check_total(int(repeats.min()) if len(repeats) else 0, total, output_size)
    return searchsorted(repeats.cumsum(0), arange(total, device=repeats.device), right=True)


@op(method=True)
def roll(input: Tensor, shifts: Ints, dims: Ints | None = ()) -> Tensor:
    """Moves elements on by `shifts`, and those that leave come back in front.

    No dims: flattened.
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
    """Turns by `k` quarters, from the first of `dims` towards the second."""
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
    """Reverses the rows."""
    return _flipped(input, 0)


@op(method=True)
def fliplr(input: Tensor) -> Tensor:
    """Reverses the columns."""
    return _flipped(input, 1)
