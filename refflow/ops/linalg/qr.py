"""The factorisation `A = Q R`, and `Q` as a product of Householder reflections.

LAPACK packs `R` and the reflections `I - tau v vᴴ` into one matrix. Vector `i` is 0 above the
diagonal, 1 on it, and column `i` of that matrix below it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matmul import mismatch
from refflow.ops.linalg.matrices import (
    column_major,
    column_major_meta,
    identity,
    no_derivative,
    per_matrix,
    require_lapack,
    require_matrices,
)
from refflow.ops.linalg.triangular import solve_triangular
from refflow.ops.rules.operands import same_dtype
from refflow.ops.shape.joining import cat


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class Reflections(NamedTuple):
    a: Tensor
    tau: Tensor


@op("linalg.qr", out=Out.EXACT)
def linalg_qr(A: Tensor, mode: str = "reduced") -> QR:
    """Factorises `A = Q R`, with orthonormal columns in `Q` and an upper triangular `R`.

    `Q` has `min(m, n)` columns if `mode` is "reduced" and `m` if it is "complete", and is empty if
    it is "r". The signs on the diagonal of `R` are arbitrary.
    """
    require_lapack(A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    *batch, m, n = A.shape
    k = m if mode == "complete" else min(m, n)
    results = column_major_meta(A, (*batch, m, k)), column_major_meta(A, (*batch, k, n))
    Q, R = _qr.several(results, A, complete=mode == "complete")
    return QR(Q.flatten()[:0].clone() if mode == "r" else Q, R)


def _qr_gradient(grads: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    (Q, R), (grad_Q, grad_R) = results, grads
    k, n = R.shape[-2:]
    if k > n:
        raise RuntimeError("the columns that mode='complete' adds to Q have no derivative")
    # The first k columns of A decide Q. Any further ones are Q times those of R.
    square, further = R[..., :k], R[..., k:]
    grad_square, grad_further = grad_R[..., :k], grad_R[..., k:]
    grad_Q = grad_Q + Q @ (further @ grad_further.mH)
    upper = (grad_square @ square.mH - Q.mH @ grad_Q).triu()
    hermitian = (upper + upper.mH) * (1 - identity(R, k) / 2)
    grad_first = solve_triangular(square.mH, grad_Q + Q @ hermitian, upper=False, left=False)
    return cat([grad_first, Q @ grad_further], -1)


@primitive(Rounding.SOLVE, a=_qr_gradient)
def _qr(a: Array, *, complete: bool) -> Any:
    return np.linalg.qr(a, "complete" if complete else "reduced")


@op(method=True, out=Out.EXACT)
def qr(input: Tensor, some: bool = True) -> QR:
    """Computes `linalg.qr` in its old form, where `some` means "reduced"."""
    return linalg_qr(input, "reduced" if some else "complete")


@op(method=True, out=True)
def geqrf(input: Tensor) -> Reflections:
    """Computes the QR factorisation in LAPACK's packed form. There is no gradient."""
    require_lapack(input, "input")
    results = column_major_meta(input), per_matrix(input, min(input.shape[-2:]))
    return Reflections(*_geqrf.several(results, input))


@primitive(Rounding.SOLVE, a=no_derivative)
def _geqrf(a: Array) -> tuple[Array, Array]:
    transposed, tau = np.linalg.qr(a, "raw")
    return transposed.mT, tau


def _require_reflections(packed: Tensor, tau: Tensor) -> None:
    require_lapack(packed, "input")
    same_dtype(input=packed, tau=tau)
    if (
        not tau.ndim
        or tau.shape[:-1] != packed.shape[:-2]
        or tau.shape[-1] > min(packed.shape[-2:])
    ):
        raise RuntimeError(
            f"tau of shape {tuple(tau.shape)} does not fit input of shape {tuple(packed.shape)}"
        )


def _reflected(
    x: Tensor, packed: Tensor, tau: Tensor, adjoint: bool = False, is_identity: bool = False
) -> Tensor:
    """Computes `Q x`, or `Qᴴ x`.

    Reflection `i` skips `i` rows, and as many columns of an identity.
    """
    m, k = packed.shape[-2], tau.shape[-1]
    vectors = packed[..., :k].tril(-1) + identity(packed, m, k)
    tau = (tau.conj() if adjoint else tau).unsqueeze(-2)
    if not k or x.is_meta:  # This has the right shape, and gives the operands their gradients.
        return x - (vectors * tau) @ (vectors.mH @ x)
    for i in range(k) if adjoint else reversed(range(k)):
        first, v = i * is_identity, vectors[..., i:, i : i + 1]
        block = x[..., i:, first:]
        if is_identity:  # The block's first row and column are still those of the identity.
            along = cat([block[..., :1, :1], v[..., 1:, :].mH @ block[..., 1:, 1:]], -1)
        else:
            along = v.mH @ block
        block = block - (v * tau[..., i : i + 1]) * along
        x = cat([x[..., :i, :], cat([x[..., i:, :first], block], -1)], -2)
    return x


@op("linalg.", out=True)
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """Returns the first `n` columns of `Q`, from the reflections packed in an `m` by `n` matrix."""
    _require_reflections(input, tau)
    m, n = input.shape[-2:]
    if m < n:
        raise RuntimeError(f"input must not have more columns than rows: {tuple(input.shape)}")
    return column_major(
        _reflected(identity(input, m, n).expand_as(input), input, tau, is_identity=True)
    )


@op(method=True, out=True)
def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    """Computes `linalg.householder_product`, under LAPACK's name."""
    return householder_product(input, input2)


@op(method=True, out=Out.EXACT)
def ormqr(
    input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """Computes `Q C`, or `C Q` if `left` is false, for a `Q` in the form that `geqrf` returns.

    With `transpose`, `Qᴴ` takes its place.
    """
    _require_reflections(input, input2)
    require_matrices(input3, "input3")
    same_dtype(input=input, input3=input3)
    if input3.shape[:-2] != input.shape[:-2] or input3.shape[-2 if left else -1] != input.shape[-2]:
        raise mismatch(input, input3)
    if left:
        return column_major(_reflected(input3, input, input2, transpose))
    return column_major(_reflected(input3.mH, input, input2, not transpose).mH)
