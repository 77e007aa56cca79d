"""Rank, the pseudoinverse and least squares, which all treat small singular values as 0."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.eigen import eigvalsh
from refflow.ops.linalg.inverse import holds_vectors
from refflow.ops.linalg.matrices import column_major, identity, mirrored, require_lapack
from refflow.ops.linalg.qr import linalg_qr
from refflow.ops.linalg.svd import decompose, svdvals
from refflow.ops.linalg.triangular import solve_triangular
from refflow.ops.rules.operands import REALS, require, same_dtype
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.rules.transforms import all_true, any_true
from refflow.ops.shape.joining import cat

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


@op("linalg.", out=True)
def matrix_rank(
    input: Tensor,
    tol: float | Tensor | None = None,
    hermitian: bool = False,
    *,
    atol: float | Tensor | None = None,
    rtol: float | Tensor | None = None,
) -> Tensor:
    """Counts the singular values that exceed both `atol` and `rtol` times the largest.

    `tol` is the old name of `atol`. By default `rtol` is `eps · max(m, n)`, or 0 if `atol` is
    positive. A tensor gives each matrix its own tolerance. With `hermitian`, only the lower
    triangle is read.
    """
    if tol is not None:
        if atol is not None or rtol is not None:
            raise TypeError("takes tol, or else atol and rtol")
        atol, rtol = tol, 0.0
    sizes = eigvalsh(input.detach()).abs() if hermitian else svdvals(input.detach())
    return _count_above(sizes, atol, rtol, max(input.shape[-2:]))


def _count_above(
    sizes: Tensor, atol: float | Tensor | None, rtol: float | Tensor | None, longer_side: int
) -> Tensor:
    def column(tolerance: float | Tensor) -> Tensor:
        if not isinstance(tolerance, Tensor):
            return sizes.new_full((1,), tolerance, dtype=dtypes.float64)
        require(tolerance.dtype, REALS, "a tolerance")
        return tolerance.detach().double().unsqueeze(-1)

    absolute = column(0.0 if atol is None else atol)
    usual = dtypes.finfo(sizes.dtype).eps * longer_side
    relative = column(usual).where(absolute <= 0, 0) if rtol is None else column(rtol)
    largest = sizes.amax(-1, keepdim=True) if sizes.shape[-1] else sizes
    return (sizes > absolute.maximum(relative * largest)).sum(-1)


@op("linalg.", out=True)
def pinv(
    input: Tensor,
    rcond: float | Tensor | None = None,
    hermitian: bool = False,
    *,
    atol: float | Tensor | None = None,
    rtol: float | Tensor | None = None,
) -> Tensor:
    """Computes the Moore-Penrose pseudoinverse `V diag(1/S) Uᴴ`.

    It uses the singular values that `linalg.matrix_rank` counts, and `rcond` is the old name of
    `rtol`. The gradient assumes that the rank stays constant.
    """
    if rcond is not None and (atol is not None or rtol is not None):
        raise TypeError("takes rcond, or else atol and rtol")
    rtol = rtol if rcond is None else rcond
    return _of_rank(input, matrix_rank(input, None, hermitian, atol=atol, rtol=rtol), hermitian)


def _of_rank(A: Tensor, rank: Tensor, hermitian: bool = False) -> Tensor:
    return _pinv(
        contiguous_like(A, (*rank.shape, A.shape[-1], A.shape[-2])), A, rank, hermitian=hermitian
    )


def _pinv_gradient(grad: Tensor, a: Tensor, result: Tensor) -> Tensor:
    if a.shape[-2] < a.shape[-1]:  # Transposing makes the square products below the smaller ones.
        return _pinv_gradient(grad.mH, a.mH, result.mH).mH
    P, G = result, grad.mH
    outside_columns = G - a @ (P @ G)
    outside_rows = G - G @ (P @ a)
    return outside_columns @ (P @ P.mH) + P.mH @ (P @ outside_rows - grad @ P.mH)


@primitive(Rounding.SOLVE, a=_pinv_gradient)
def _pinv(a: Array, rank: Array, *, hermitian: bool) -> Array:
    U, S, Vh = decompose(mirrored(a) if hermitian else a, full_matrices=False)
    inverted = np.where(np.arange(S.shape[-1]) < rank[..., None], 1 / S, 0)
    return np.asarray(Vh.conj().mT * inverted[..., None, :] @ U.conj().mT)


@op(method=True)
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """Computes `linalg.pinv` with an older default, which in float32 keeps rounding noise."""
    return pinv(input, rcond)


@op("linalg.", out=True, one_node=True)
def lstsq(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """Finds the `X` of least norm that minimises `‖A X - b‖`: `pinv(A, rcond) @ b`.

    `driver` decides which other results are filled in, and the rest are empty. "gels" assumes full
    rank, and returns no rank. "gelsd" and "gelss" return the singular values. The squared residuals
    are returned for tall matrices that all have full rank, except by "gelsy", the CPU's default.
    """
    require_lapack(input, "input")
    same_dtype(input=input, b=b)
    driver = (driver or ("gels" if input.is_cuda else "gelsy")).lower()
    if driver not in _DRIVERS:
        raise RuntimeError(f"driver must be one of {_DRIVERS}, not {driver!r}")
    are_vectors = holds_vectors(input, b)
    B = b.unsqueeze(-1) if are_vectors else b
    m, n = input.shape[-2:]
    if B.ndim != input.ndim or B.shape[-2] != m:
        raise RuntimeError(
            f"b of shape {tuple(b.shape)} does not fit input of shape {tuple(input.shape)}"
        )
    eps = dtypes.finfo(input.dtype).eps
    if rcond is not None and rcond < 0:  # In LAPACK a negative value asks for the unit roundoff.
        rcond = eps / 2
    X = None
    if driver in ("gels", "gelsy"):
        X = _solve_by_qr(input, B, max(rcond or 0, eps * max(m, n)))
    if X is None:
        values = svdvals(input.detach())
        rank = _count_above(values, None, 0.0 if driver == "gels" else rcond, max(m, n))
        X = _of_rank(input, rank) @ B
    else:
        values = input.new_empty(0, dtype=input.dtype.to_real())
        rank = input.new_full(input.shape[:-2], n, dtype=dtypes.int64)
    residuals = X.flatten()[:0].abs()
    if m > n and driver != "gelsy" and (driver == "gels" or not any_true(rank != n)):
        residuals = (input @ X - B).abs().square().sum(-2)
    # LAPACK leaves X in the first rows of a matrix that had room for B.
    room = X.new_zeros((*X.shape[:-2], max(m - n, 0), X.shape[-1]))
    X = column_major(cat([X, room], -2))[..., :n, :]
    return LeastSquares(
        X.squeeze(-1) if are_vectors else X,
        residuals,
        rank.new_empty(0) if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else values.new_empty(0),
    )


def _solve_by_qr(A: Tensor, B: Tensor, rcond: float) -> Tensor | None:
    """Solves without the SVD, or returns None unless all columns are clearly independent.

    The product of the Frobenius norms of `R` and its inverse is at least the condition number.
    """
    if A.shape[-2] < A.shape[-1] or not A.numel():
        return None
    Q, R = linalg_qr(A)
    inverse = solve_triangular(R.detach(), identity(A, A.shape[-1]), upper=True)
    condition = R.detach().norm(dim=(-2, -1)) * inverse.norm(dim=(-2, -1))
    is_regular = all_true(condition * rcond < 0.5)
    return solve_triangular(R, Q.mH @ B, upper=True) if is_regular else None
