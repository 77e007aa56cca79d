"""Eigenvalues and eigenvectors, `A V = V diag(values)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.cholesky import linalg_cholesky
from refflow.ops.linalg.inverse import unchecked_solve
from refflow.ops.linalg.matrices import (
    LinAlgError,
    column_major_meta,
    converging,
    per_matrix,
    require_free_phase,
    require_lapack,
    safe_divide,
)
from refflow.ops.linalg.triangular import solve_triangular
from refflow.ops.rules.transforms import may_be_differentiated


class Eigensystem(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def _gaps(values: Tensor) -> Tensor:
    """Returns `values[j] - values[i]` in row `i` and column `j`."""
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def _off_diagonal(x: Tensor) -> Tensor:
    return x.tril(-1) + x.triu(1)


def _triangle(A: Tensor, UPLO: str) -> str:
    require_lapack(A, square=True)
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    return UPLO.upper()


@op("linalg.", out=Out.EXACT)
def eigh(input: Tensor, UPLO: str = "L") -> Eigensystem:
    """Computes the eigenvalues and orthonormal eigenvectors of a Hermitian matrix.

    The values ascend, and the sign or phase of each vector is arbitrary. Only the triangle `UPLO`
    is read. The matrix is assumed to be Hermitian, and so its gradient is Hermitian too.
    """
    triangle = _triangle(input, UPLO)
    values = per_matrix(input, input.shape[-1], dtype=input.dtype.to_real())
    return Eigensystem(*_eigh.several([values, column_major_meta(input)], input, triangle=triangle))


def _eigh_gradient(grads: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    (values, V), (grad_values, grad_V) = results, grads
    turn = V.mH @ grad_V
    require_free_phase(turn.diagonal(0, -2, -1))
    mixing = safe_divide(_off_diagonal(turn - turn.mH) / 2, _gaps(values))
    return V @ (mixing + grad_values.diag_embed()) @ V.mH


@primitive(Rounding.SOLVE, a=_eigh_gradient)
def _eigh(a: Array, *, triangle: Any) -> Any:
    with converging():
        return np.linalg.eigh(a, triangle)


@op("linalg.", out=Out.EXACT)
def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    """Computes the eigenvalues of a Hermitian matrix, in ascending order."""
    if may_be_differentiated(input):  # The gradient needs the vectors.
        return eigh(input, UPLO).eigenvalues
    values: Tensor = _eigvalsh(input, triangle=_triangle(input, UPLO))
    return values


@decomposition(
    lambda a, triangle: per_matrix(a, a.shape[-1], dtype=a.dtype.to_real()), a=lambda: None
)
def _eigvalsh(a: Tensor, *, triangle: str) -> Tensor:
    return eigh(a, triangle).eigenvalues


@op()
def lobpcg(
    A: Tensor,
    k: int | None = None,
    B: Tensor | None = None,
    X: Tensor | None = None,
    n: int | None = None,
    iK: Tensor | None = None,
    niter: int | None = None,
    tol: float | None = None,
    largest: bool | None = None,
    method: str | None = None,
    tracker: Any = None,
    ortho_iparams: Any = None,
    ortho_fparams: Any = None,
    ortho_bparams: Any = None,
) -> tuple[Tensor, Tensor]:
    """Finds the `k` largest or smallest solutions of `A v = value · B v`, most extreme first.

    `A` is symmetric and `B` positive definite. This implementation does not iterate, but runs a
    full `linalg.eigh` in cubic time. So `X` only provides the default of `k`, the other iteration
    settings have no effect, and a `tracker` raises an error.
    """
    require_lapack(A, square=True)
    if tracker is not None:
        raise NotImplementedError("there are no iterations for a tracker to follow")
    k = k if k is not None else 1 if X is None else X.shape[-1]
    if not 0 < k <= A.shape[-1]:
        raise ValueError(f"k must be from 1 to the order of A, {A.shape[-1]}, not {k}")
    if X is not None and X.shape[-2:-1] != A.shape[-1:]:
        raise AssertionError(f"X must have {A.shape[-1]} rows, but has shape {tuple(X.shape)}")
    A = _hermitian_part(A)
    if B is None:
        values, V = eigh(A)
    else:  # With B = L Lᴴ, the vectors Lᴴ v are the eigenvectors of L⁻¹ A L⁻ᴴ.
        L = linalg_cholesky(_hermitian_part(B))
        half = solve_triangular(L, A, upper=False)
        values, V = eigh(solve_triangular(L.mH, half, upper=True, left=False))
        V = solve_triangular(L.mH, V, upper=True)
    if largest is not False:
        values, V = values.flip(-1), V.flip(-1)
    return values[..., :k].contiguous(), V[..., :k].contiguous()


def _hermitian_part(matrix: Tensor) -> Tensor:
    """Averages both triangles, so that the Hermitian gradient is the true one."""
    return matrix + (matrix.mH - matrix) / 2


@op("linalg.", out=True)
def eig(input: Tensor) -> Eigensystem:
    """Computes the eigenvalues and unit eigenvectors of a square matrix.

    Both are complex, and in no particular order. NaN or infinity in the matrix raises an error.
    """
    require_lapack(input, square=True)
    dtype = input.dtype.to_complex()
    results = per_matrix(input, input.shape[-1], dtype=dtype), column_major_meta(input, dtype=dtype)
    return Eigensystem(*_eig.several(results, input))


def _eig_gradient(grads: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    (values, V), (grad_values, grad_V) = results, grads
    turn = V.mH @ grad_V
    along = turn.diagonal(0, -2, -1)
    require_free_phase(along)
    across = turn - V.mH @ V * along.real.unsqueeze(-2)  # Each vector keeps its length of 1.
    mixing = safe_divide(_off_diagonal(across), _gaps(values).conj())
    return unchecked_solve(V.mH, (mixing + grad_values.diag_embed()) @ V.mH)


@primitive(Rounding.SOLVE, a=_eig_gradient)
def _eig(a: Array) -> tuple[Array, Array]:
    if not np.isfinite(a).all():
        raise LinAlgError("the matrix must not hold NaN or infinity")
    with converging():
        values, vectors = np.linalg.eig(a)
    return values.astype(complex), vectors.astype(complex)


@op("linalg.", out=True)
def eigvals(input: Tensor) -> Tensor:
    """Computes the complex eigenvalues of a square matrix, in no particular order."""
    if may_be_differentiated(input):  # The gradient needs the vectors.
        return eig(input).eigenvalues
    require_lapack(input, square=True)
    values: Tensor = _eigvals(input)
    return values


@decomposition(lambda a: per_matrix(a, a.shape[-1], dtype=a.dtype.to_complex()), a=lambda: None)
def _eigvals(a: Tensor) -> Tensor:
    return eig(a).eigenvalues
