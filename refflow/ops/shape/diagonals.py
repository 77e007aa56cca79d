"""Diagonals and triangles of matrices. Diagonal `k` holds the elements `[i, i + k]`."""

from __future__ import annotations

import functools
import operator
from typing import Unpack

import numpy as np

from refflow.core.dispatch.arguments import Options
from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import copy, decomposition, uninitialised, view
from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.promotion import promote_types
from refflow.core.tensor.tensor import from_array
from refflow.ops.creation.options import create
from refflow.ops.creation.ranges import arange
from refflow.ops.rules.dims import wrap_dim
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.broadcasting import atleast_2d


@op(method=True)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Views the elements `[i, i + offset]` of two dims.

    Both dims are removed, and the diagonal becomes the last dim.
    """
    rows, columns = wrap_dim(dim1, input), wrap_dim(dim2, input)
    if rows == columns:
        raise RuntimeError(f"dim1 {dim1} and dim2 {dim2} are the same dim")
    return _diagonal(input, offset=offset, rows=rows, columns=columns)


def _diagonal_gradient(
    grad: Tensor, x_meta: TensorMeta, offset: int, rows: int, columns: int
) -> Tensor:
    whole = grad.new_zeros(x_meta.shape)
    whole.diagonal(offset, rows, columns).copy_(grad)
    return whole


@view(x=_diagonal_gradient)
def _diagonal(x: TensorMeta, *, offset: int, rows: int, columns: int) -> tuple[TensorMeta, int]:
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(x.shape[rows] - row, x.shape[columns] - column), 0)
    others = [dim for dim in range(x.ndim) if dim not in (rows, columns)]
    shape = [*(x.shape[dim] for dim in others), length]
    strides = [*(x.strides[dim] for dim in others), x.strides[rows] + x.strides[columns]]
    start = row * x.strides[rows] + column * x.strides[columns] if length else 0
    return x.restrided(shape, strides), start


@op(method=True)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Builds square matrices of zeros that have the last dim of `input` on a diagonal.

    The rows and columns go in `dim1` and `dim2`.
    """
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
    """Builds a diagonal matrix from a vector, or copies the diagonal of a matrix.

    >>> refflow.tensor([1, 2]).diag()
    tensor([[1, 0],
            [0, 2]])
    """
    if input.ndim not in (1, 2):
        raise RuntimeError(f"input must be 1D or 2D, not of shape {tuple(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@op(method=True)
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """Builds a diagonal matrix from the flattened input."""
    return diag_embed(input.flatten(), offset)


@op()
def block_diag(*tensors: Tensor) -> Tensor:
    """Builds a block-diagonal matrix from the given matrices.

    Dtypes are promoted, and a vector counts as a row.
    """
    if any(x.ndim > 2 for x in tensors):
        raise RuntimeError(f"needs at most 2 dims, not shapes {[tuple(x.shape) for x in tensors]}")
    if not tensors:
        return create({}, (1, 0), uninitialised)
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


_FAR = 2**62  # A diagonal beyond this misses every matrix, and a row added to it cannot overflow.


def band(x: Tensor, low: int, high: int) -> Tensor:
    """Keeps the diagonals from `low` to `high` of each matrix, and sets the rest to zero."""
    return _band.into(contiguous_like(x, x._desc.shape), x, low=low, high=high)


@decomposition(
    lambda x, **_: contiguous_like(x, x._desc.shape),
    x=lambda grad, low, high: band(grad, low, high),
)
def _band(x: Tensor, *, low: int, high: int) -> Tensor:
    rows, columns = (arange(size, device=x.device) for size in x.shape[-2:])
    outside = [columns < (rows + low).unsqueeze(1)] if low > -_FAR else []
    outside += [columns > (rows + high).unsqueeze(1)] if high < _FAR or not outside else []
    return x.masked_fill(functools.reduce(operator.or_, outside), 0).contiguous()


def _checked_diagonal(x: Tensor, diagonal: int) -> int:
    if x.ndim < 2:
        raise RuntimeError(f"input must have at least 2 dims, not shape {tuple(x.shape)}")
    return min(max(diagonal, -_FAR), _FAR)


@op(method=True, inplace=True, out=Out.EXACT)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Keeps the lower triangle of each matrix, and zeroes the elements above `diagonal`.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.tril()
    tensor([[1, 0],
            [3, 4]])
    """
    return band(input, low=-_FAR, high=_checked_diagonal(input, diagonal))


@op(method=True, inplace=True, out=Out.EXACT)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Keeps the upper triangle of each matrix, and zeroes the elements below `diagonal`.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.triu()
    tensor([[1, 2],
            [0, 4]])
    """
    return band(input, low=_checked_diagonal(input, diagonal), high=_FAR)


def _count_below(row: int, col: int, diagonal: int) -> int:
    """Counts the elements on or below `diagonal`. Row `i` has up to `i + diagonal + 1` of them."""

    def up_to(last: int) -> int:
        """Sums `clip(n, 0, col)` over `n <= last`."""
        rising = min(max(last, 0), col)
        return rising * (rising + 1) // 2 + max(last - col, 0) * col

    return up_to(row + diagonal) - up_to(diagonal)


def _triangle_indices(row: int, col: int, offset: int, upper: bool, options: Options) -> Tensor:
    if min(row, col) < 0:
        raise RuntimeError(f"row {row} and col {col} must not be negative")
    diagonal = min(max(offset - upper, -row), col)  # The last diagonal of the lower part.
    count = _count_below(row, col, diagonal)
    count = row * col - count if upper else count

    def fill(meta: TensorMeta) -> Tensor:
        if meta.device is devices.META or not count:
            return uninitialised(meta)
        below = (np.arange(row) + diagonal + 1).clip(0, col)
        firsts, lengths = (below, col - below) if upper else (0, below)
        shifts = firsts - (lengths.cumsum() - lengths)
        places = np.arange(row).repeat(lengths), np.arange(count) + shifts.repeat(lengths)
        return copy(meta, from_array(np.stack(places)))

    return create(options, (2, count), fill, dtypes.int64)


@op()
def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """Returns a 2 by N tensor of the row and column indices of the elements that `tril` keeps."""
    return _triangle_indices(row, col, offset, False, options)


@op()
def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """Returns a 2 by N tensor of the row and column indices of the elements that `triu` keeps."""
    return _triangle_indices(row, col, offset, True, options)


@op("Tensor.", mutates=True)
def fill_diagonal_(self: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    """Fills the main diagonal in place.

    With `wrap`, the diagonal of a tall matrix skips a row and starts again.
    """
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(f"needs a matrix, or dims of equal size, not shape {tuple(self.shape)}")
    period = self.shape[1] + 1
    # The number of whole squares, each with a skipped row below it.
    squares = len(self) // period if wrap else 0
    step = sum(self.stride())
    if squares:
        self.as_strided([squares, period - 1], [period * self.stride(0), step]).fill_(fill_value)
    below = self[squares * period :]
    below.as_strided([min(below.shape)], [step]).fill_(fill_value)
    return self
