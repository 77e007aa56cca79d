"""Matrix inverses and square linear systems, by Gaussian elimination."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.lu import zero_pivot
from refflow.ops.linalg.matrices import (
    column_major,
    column_major_meta,
    lapack,
    per_matrix,
    require_inexact,
    require_lapack,
    system_shape,
)


class CheckedInverse(NamedTuple):
    inverse: Tensor
    info: Tensor


class CheckedSolution(NamedTuple):
    result: Tensor
    info: Tensor


@op("linalg.", out=Out.EXACT)
def inv(A: Tensor) -> Tensor:
    """Computes the inverse of each square matrix. The result is column-major, as in LAPACK.

    A singular matrix raises an error. It counts as singular when elimination in its own dtype meets
    an exact 0.

    >>> refflow.linalg.inv(refflow.tensor([[1.0, 2.0], [3.0, 4.0]]))
    tensor([[-2.0000,  1.0000],
            [ 1.5000, -0.5000]])
    """
    return inv_ex(A, check_errors=True).inverse


@op("linalg.", out=Out.EXACT)
def inv_ex(A: Tensor, *, check_errors: bool = False) -> CheckedInverse:
    """Computes `linalg.inv`, and returns an `info` code instead of raising.

    `info` is the position of the first zero pivot, counted from 1, or 0 if there is none.
    """
    require_inexact(A, "A")
    require_lapack(A, square=True)
    return CheckedInverse(*_checked_inv(A, check=check_errors))


def _inv_gradient(grad: Tensor, result: Tensor) -> Tensor:
    return -result.mH @ grad @ result.mH


@decomposition(
    lambda a, check: (column_major_meta(a), per_matrix(a, dtype=dtypes.int32)), a=_inv_gradient
)
def _checked_inv(a: Tensor, *, check: bool) -> tuple[Tensor, Tensor]:
    """Returns the inverse and its `info`. A kernel gets both from one elimination."""
    info = zero_pivot(a, check)
    return unchecked_inverse(a), info


def unchecked_inverse(A: Tensor) -> Tensor:
    return _inv(column_major_meta(A), A)


@primitive(Rounding.SOLVE, a=_inv_gradient)
def _inv(a: Array) -> Array:
    return np.asarray(_solve.body(a, np.eye(a.shape[-1], dtype=a.dtype)))


@op(method=True, out=Out.EXACT)
def inverse(input: Tensor) -> Tensor:
    """Computes `linalg.inv`, under its old name."""
    return inv(input)


@op("linalg.", out=Out.EXACT)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """Solves `A X = B`, or `X A = B` if `left` is false. A singular `A` raises an error.

    `B` is a batch of vectors if it is 1D or has the shape `A.shape[:-1]`, and else of matrices.

    >>> refflow.linalg.solve(refflow.tensor([[2.0, 0.0], [1.0, 1.0]]), refflow.tensor([4.0, 5.0]))
    tensor([2., 3.])
    """
    return solve_ex(A, B, left=left, check_errors=True).result


@op("linalg.", out=Out.EXACT)
def solve_ex(
    A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False
) -> CheckedSolution:
    """Computes `linalg.solve`, and returns the `info` of `linalg.inv_ex` instead of raising."""
    are_vectors = holds_vectors(A, B)
    if are_vectors and not left:
        raise RuntimeError(f"with left=False, B must hold matrices, but has shape {tuple(B.shape)}")
    columns = B.unsqueeze(-1) if are_vectors else B
    system_shape(A, columns, left)
    X, info = _checked_solve(*((A, columns) if left else (A.mT, columns.mT)), check=check_errors)
    X = X if left else X.mT
    if are_vectors:
        X = column_major(X.squeeze(-1)) if X.ndim > 2 else X.squeeze(-1)
    return CheckedSolution(X, info)


def holds_vectors(A: Tensor, B: Tensor) -> bool:
    return B.ndim == 1 or B.shape == A.shape[:-1]


def unchecked_solve(A: Tensor, B: Tensor) -> Tensor:
    return _solve(column_major_meta(A, system_shape(A, B)), A, B)


def _solve_gradients(grad: Tensor, a: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    grad_b = unchecked_solve(a.mH, grad)
    return -grad_b @ result.mH, grad_b


@decomposition(
    lambda a, b, check: (
        column_major_meta(a, system_shape(a, b)),
        per_matrix(a, dtype=dtypes.int32),
    ),
    gradients=_solve_gradients,
)
def _checked_solve(a: Tensor, b: Tensor, *, check: bool) -> tuple[Tensor, Tensor]:
    """Returns the solution and its `info`. A kernel gets both from one elimination."""
    info = zero_pivot(a, check)
    return unchecked_solve(a, b), info


@primitive(Rounding.SOLVE, gradients=_solve_gradients)
def _solve(a: Array, b: Array) -> Array:
    def solve(a: Array, b: Array) -> Any:
        packed, pivots, x, is_singular = lapack("gesv", a)(a, b)
        # `gesv` stops at a pivot of 0, where substitution gives the infinities that PyTorch does.
        return lapack("getrs", a)(packed, pivots, b)[0] if is_singular else x

    return np.asarray(np.vectorize(solve, signature="(n,n),(n,k)->(n,k)")(a, b))


@op("linalg.", out=True)
def tensorinv(input: Tensor, ind: int = 2) -> Tensor:
    """Computes the inverse under `tensordot`. The first `ind` dims index the rows of the matrix."""
    rows, columns = input.shape[:ind], input.shape[ind:]
    if ind < 1 or rows.numel() != columns.numel():
        raise RuntimeError(
            f"ind {ind} does not cut shape {tuple(input.shape)} into a square matrix"
        )
    return inv(input.reshape(rows.numel(), columns.numel())).reshape((*columns, *rows))


@op("linalg.", out=True)
def tensorsolve(input: Tensor, other: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """Solves `tensordot(input, X, X.ndim) = other`, after moving `dims` of `input` to the end."""
    A = input.movedim(dims, tuple(range(-len(dims), 0))) if dims else input
    shape = A.shape[other.ndim :]
    if A.numel() != shape.numel() ** 2:
        raise RuntimeError(
            f"shape {tuple(A.shape)} is not a square matrix when split after {other.ndim} dims"
        )
    return solve(A.reshape(shape.numel(), shape.numel()), other.flatten()).reshape(shape)
