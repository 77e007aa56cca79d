"""The singular value decomposition, `A = U diag(S) Vᴴ`, whole or of low rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matrices import (
    LinAlgError,
    column_major_meta,
    converging,
    per_matrix,
    require_free_phase,
    require_lapack,
    safe_divide,
)
from refflow.ops.linalg.qr import linalg_qr
from refflow.ops.random.uniform_and_normal import randn

_DRIVERS = ("gesvd", "gesvdj", "gesvda")  # These are PyTorch's choices on a GPU.


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class OldSVD(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


def _singular_values(A: Tensor, driver: str | None) -> TensorMeta:
    require_lapack(A)
    if driver is not None and (A.device.type != "cuda" or driver not in _DRIVERS):
        raise RuntimeError(f"driver must be None, or on a GPU one of {_DRIVERS}, not {driver!r}")
    return per_matrix(A, min(A.shape[-2:]), dtype=A.dtype.to_real())


@op("linalg.svd", out=Out.EXACT)
def linalg_svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVD:
    """Computes the singular value decomposition `A = U diag(S) Vh`.

    `S` descends, and the sign or phase of each pair of vectors is arbitrary. `full_matrices`
    completes `U` and `Vh` to square matrices, whose extra vectors get no gradient. `driver` has no
    effect.
    """
    values = _singular_values(A, driver)
    *batch, m, n = A.shape
    left, right = (m, n) if full_matrices else (min(m, n),) * 2
    results = (
        column_major_meta(A, (*batch, m, left)),
        values,
        column_major_meta(A, (*batch, right, n)),
    )
    return SVD(*_svd.several(results, A, full=full_matrices))


def _svd_gradient(grads: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    S, k = results[1], results[1].shape[-1]
    (U, grad_U), (V, grad_V) = [
        (vectors[..., :k], grad_vectors[..., :k])
        for vectors, grad_vectors in [(results[0], grads[0]), (results[2].mH, grads[2].mH)]
    ]
    within_U, within_V = U.mH @ grad_U, V.mH @ grad_V
    turn_U, turn_V = (within_U - within_U.mH) / 2, (within_V - within_V.mH) / 2
    together, opposed = turn_U + turn_V, turn_U - turn_V
    require_free_phase(together.diagonal(0, -2, -1))
    row, column = S.unsqueeze(-2), S.unsqueeze(-1)
    mixing = safe_divide(together.tril(-1) + together.triu(1), row - column)
    mixing = mixing + safe_divide(opposed, row + column)
    total = U @ (mixing + grads[1].diag_embed()) @ V.mH
    # The vectors of the longer side can also leave the space that they span.
    if U.shape[-2] > k:
        return total + safe_divide(grad_U - U @ within_U, row) @ V.mH
    if V.shape[-2] > k:
        return total + U @ safe_divide(grad_V - V @ within_V, row).mH
    return total


def decompose(a: Array, **options: Any) -> Any:
    """Calls NumPy's SVD. A matrix with an infinity, on which LAPACK may hang, gives NaN."""
    if np.isnan(a).any():
        raise LinAlgError("the iteration cannot converge, because a matrix holds NaN")
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    with converging():
        found = np.linalg.svd(np.where(is_finite, a, 0), **options)
    spoil = np.where(is_finite, 1, np.nan)
    if isinstance(found, tuple):
        return found[0] * spoil, found[1] * spoil[..., 0], found[2] * spoil
    return found * spoil[..., 0]


@primitive(Rounding.SOLVE, a=_svd_gradient)
def _svd(a: Array, *, full: bool) -> Any:
    return decompose(a, full_matrices=full)


@op("linalg.", out=Out.EXACT)
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """Computes the singular values, in descending order."""
    return _svdvals(_singular_values(A, driver), A)


def _svdvals_gradient(grad: Tensor, a: Tensor) -> Tensor:
    U, _, Vh = linalg_svd(a, full_matrices=False)
    return U * grad.unsqueeze(-2) @ Vh


@primitive(Rounding.SOLVE, a=_svdvals_gradient)
def _svdvals(a: Array) -> Any:
    return decompose(a, compute_uv=False)


@op(method=True, out=Out.EXACT)
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> OldSVD:
    """Computes `linalg.svd` in its old form, which returns `V` instead of `Vh`.

    Without `compute_uv`, `U` and `V` are zeros.
    """
    if compute_uv:
        U, S, Vh = linalg_svd(input, full_matrices=not some)
        return OldSVD(U, S, Vh.mH)
    S = svdvals(input)
    *batch, m, n = input.shape
    return OldSVD(input.new_zeros((*batch, m, m)), S, input.new_zeros((*batch, n, n)).mT)


@op()
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Approximates `U`, `S` and `V` for the `q` largest singular values of `A - M`.

    The method is Halko, Martinsson and Tropp's: apply the matrix to `q` random vectors, sharpen
    them `niter` times, and decompose it within their span. It is exact if the rank is at most `q`.
    """
    require_lapack(A)
    A = A if M is None else A - M.expand(A.shape)
    if A.shape[-2] < A.shape[-1]:
        V, S, U = svd_lowrank(A.mH, q, niter)
        return U, S, V
    probes = randn(A.shape[-1], 6 if q is None else q, dtype=A.dtype, device=A.device)
    basis = linalg_qr(A @ probes).Q
    for _ in range(2 if niter is None else niter):
        basis = linalg_qr(A @ linalg_qr(A.mH @ basis).Q).Q
    U, S, Vh = linalg_svd(basis.mH @ A, full_matrices=False)
    return basis @ U, S, Vh.mH


@op()
def pca_lowrank(
    A: Tensor, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """Approximates principal components: `svd_lowrank` of the centred rows of `A`.

    `V` holds the principal directions.
    """
    require_lapack(A)
    most = min(A.shape[-2:])
    if niter < 0 or not 0 <= (q or 0) <= most:
        raise ValueError(f"q must be from 0 to {most} and niter at least 0, not {q} and {niter}")
    mean = A.mean(-2, keepdim=True) if center else None
    return svd_lowrank(A, min(6, most) if q is None else q, niter, mean)
