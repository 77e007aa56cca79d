"""Copies that repeat a tensor or its elements."""

from __future__ import annotations

import math

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.rules.dims import parse_varargs, replace_dim, wrap_dim
from refflow.ops.rules.result_meta import CONTIGUOUS


@op("Tensor.")
def repeat(self: Tensor, *repeats: Ints) -> Tensor:
    """Tiles the tensor, `repeats[d]` times along dim `d`. Extra counts add dims in front.

    >>> refflow.tensor([1, 2]).repeat(2, 2)
    tensor([[1, 2, 1, 2],
            [1, 2, 1, 2]])
    """
    times = parse_varargs(repeats)
    if len(times) < self.ndim or min(times, default=0) < 0:
        raise RuntimeError(f"repeats {times} needs a count for each dim of {tuple(self.shape)}")
    pairs = list(zip(times, (1,) * (len(times) - self.ndim) + self.shape, strict=True))
    tiles = self.reshape([n for _, size in pairs for n in (1, size)])
    tiles = tiles.expand([n for pair in pairs for n in pair]).clone(memory_format=CONTIGUOUS)
    return tiles.view([math.prod(pair) for pair in pairs])


@op(method=True)
def tile(input: Tensor, *dims: Ints) -> Tensor:
    """Tiles the tensor as `repeat` does, and takes missing leading counts to be 1."""
    counts = parse_varargs(dims)
    return input.repeat((1,) * (input.ndim - len(counts)) + counts)


@op(method=True)
def repeat_interleave(
    input: Tensor | None = None,
    repeats: Tensor | int | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeats each slice along `dim`, or each element of the flattened input.

    `repeats` is one count for all, or a tensor with a count for each. If `input` is given alone, it
    holds the counts, and the numbers 0, 1, 2, ... are repeated.

    >>> refflow.tensor([1, 2]).repeat_interleave(refflow.tensor([3, 1]))
    tensor([1, 1, 1, 2])
    """
    if input is None or repeats is None:
        counts = repeats if input is None else input
        if not isinstance(counts, Tensor):
            raise TypeError("needs an input and repeats, or a tensor of repeats alone")
        return _source_indices(counts, output_size).to(counts.dtype)
    x, dim = (input.flatten(), 0) if dim is None else (input, wrap_dim(dim, input))
    if not x.ndim:
        raise IndexError("a 0-d tensor has no dim to repeat along")
    if isinstance(repeats, Tensor):
        if repeats.ndim > 1 or repeats.numel() not in (1, x.shape[dim]):
            raise RuntimeError(
                f"repeats must have size 1 or the size {x.shape[dim]} of dim {dim}, "
                f"not shape {tuple(repeats.shape)}"
            )
        return x.index_select(dim, _source_indices(repeats.expand(x.shape[dim]), output_size))
    _check_total(repeats, repeats * x.shape[dim], output_size)
    copies = x.unsqueeze(dim + 1).expand(replace_dim(x.shape, dim, x.shape[dim], repeats))
    return copies.clone(memory_format=CONTIGUOUS).flatten(dim, dim + 1)


def _check_total(least: int, total: int, output_size: int | None) -> None:
    if least < 0:
        raise RuntimeError(f"repeats must not be negative, but one is {least}")
    if output_size not in (None, total):
        raise RuntimeError(f"output_size is {output_size}, but the repeats add up to {total}")


def _source_indices(repeats: Tensor, output_size: int | None) -> Tensor:
    """Returns, for each position in the result, the index of the slice that fills it."""
    if repeats.ndim != 1 or repeats.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(f"repeats must be an int32 or int64 vector, not {repeats!r}")
    total = int(repeats.sum())
    _check_total(int(repeats.min()) if len(repeats) else 0, total, output_size)
    ends = repeats.cumsum(0)  # The index steps up wherever a slice's copies end.
    steps = ends.new_zeros(total + 1).index_add_(0, ends, ends.new_ones(()).expand(ends.shape))
    return steps[:total].cumsum(0)
