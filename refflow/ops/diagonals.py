"""Matrices built around their diagonals, and triangles. Diagonal `k` holds `[i, i + k]`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Unpack

from refflow.core import devices, dtypes
from refflow.core.arguments import Options
from refflow.core.devices import Device
from refflow.core.dtypes import Number
from refflow.core.op import Out, op
from refflow.core.primitive import copy, uninitialised
from refflow.core.promotion import promote_types
from refflow.core.tensor import Tensor
from refflow.ops.creation import arange, make
from refflow.ops.rules.dims import wrap_dim
from refflow.ops.shaping import atleast_2d


@op(method=True)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices in `dim1` and `dim2`: zeros, with the last dim of `input` as a diagonal."""
    if not input.ndim:
        raise IndexError("a 0-d tensor has no dim to lay along a diagonal")
    shape = list(input.shape[:-1])
    for dim in sorted(wrap_dim(each, input, extra=1) for each in (dim1, dim2)):
        shape.insert(dim, input.shape[-1] + abs(offset))
    result = input.new_zeros(shape)
    result.diagonal(offset, dim1, dim2).copy_(input)
    return result


@op(method=True, out=Out.EXACT)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A vector becomes the diagonal of a matrix, and a matrix gives a copy of its diagonal."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"input must be 1D or 2D, not of shape {tuple(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@op(method=True)
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """`diag` of the flattened input."""
    return diag_embed(input.flatten(), offset)


@op()
def block_diag(*tensors: Tensor) -> Tensor:
    """The matrices corner to corner, with zeros around them.

    They promote, and a vector is a row.
    """
    if any(x.ndim > 2 for x in tensors):
        raise RuntimeError(f"needs at most 2 dims, not shapes {[tuple(x.shape) for x in tensors]}")
    if not tensors:
        return make({}, (1, 0), uninitialised)
    blocks = atleast_2d(tensors)
    dtype = functools.reduce(promote_types, [x.dtype for x in blocks])
    result = tensors[0].new_zeros(
        [sum(x.shape[dim] for x in blocks) for dim in (0, 1)], dtype=dtype
    )
    row = column = 0
    for block in blocks:
        result[row : row + block.shape[0], column : column + block.shape[1]] = block
        row, column = row + block.shape[0], column + block.shape[1]
    return result


def _diagonal_numbers(rows: int, columns: int, device: Device | None) -> Tensor:
    return arange(columns, device=device) - arange(rows, device=device).unsqueeze(1)


def _numbered(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise RuntimeError(f"input must have at least 2 dims, not shape {tuple(x.shape)}")
    return _diagonal_numbers(x.shape[-2], x.shape[-1], x.device)


@op(method=True, inplace=True, out=Out.EXACT)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above `diagonal`."""
    return input.masked_fill(_numbered(input) > diagonal, 0)


@op(method=True, inplace=True, out=Out.EXACT)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below `diagonal`."""
    return input.masked_fill(_numbered(input) < diagonal, 0)


def _where_holds(row: int, col: int, keep: Callable[[Tensor], Tensor], options: Options) -> Tensor:
    if min(row, col) < 0:
        raise RuntimeError(f"row {row} and col {col} must not be negative")
    places = keep(_diagonal_numbers(row, col, devices.CPU)).nonzero().t()
    return make(options, places.shape, lambda layout: copy(layout, places), dtypes.int64)


@op()
def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows, and below them the columns, of the elements that `tril` keeps."""
    return _where_holds(row, col, lambda numbers: numbers <= offset, options)


@op()
def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows, and below them the columns, of the elements that `triu` keeps."""
    return _where_holds(row, col, lambda numbers: numbers >= offset, options)


@op("Tensor.", eager=True)
def fill_diagonal_(self: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    """Sets the elements whose indices are all equal. With `wrap`, a tall matrix starts again."""
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(f"needs a matrix, or dims of equal size, not shape {tuple(self.shape)}")
    period = self.shape[1] + 1
    for start in range(0, len(self), period) if wrap else [0]:
        below = self[start:]
        below.as_strided([min(below.shape)], [sum(self.stride())]).fill_(fill_value)
    return self
