"""Determinants: the product of the pivots, with a sign for each exchange of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.inverse import unchecked_inverse
from refflow.ops.linalg.lu import eliminate
from refflow.ops.linalg.matrices import identity, per_matrix, require_lapack
from refflow.ops.linalg.svd import linalg_svd
from refflow.ops.rules.transforms import any_true


class SignedLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _signed_pivots(a: Array) -> Array:
    packed, rows = eliminate(a)
    pivots = packed.diagonal(0, -2, -1)
    return np.where(rows == np.arange(a.shape[-1]), pivots, -pivots)


@op(method=True, out=True, aliases=["linalg.det"])
def det(A: Tensor) -> Tensor:
    """Computes the determinant of each matrix.

    That of an empty matrix is 1, and the gradient is right even for a singular matrix.
    """
    require_lapack(A, square=True)
    return _det(per_matrix(A), A)


def _det_gradient(grad: Tensor, a: Tensor, result: Tensor) -> Tensor:
    """Scales the cofactors, which are `det(A) A⁻ᵀ`, or come from the SVD if `A` is singular."""
    grad, result = grad[..., None, None], result[..., None, None]
    singular, unit = result == 0, identity(a, a.shape[-1])
    cofactors = (result * unchecked_inverse(unit.where(singular, a))).mH
    if any_true(singular):
        U, S, Vh = linalg_svd(a.where(singular, unit))
        # For each singular value, the product of all the others.
        others = S.unsqueeze(-2).where(unit == 0, 1).prod(-1)
        phase = det(U @ Vh).conj()[..., None, None]
        cofactors = (phase * U * others.unsqueeze(-2) @ Vh).where(singular, cofactors)
    return grad * cofactors


@primitive(Rounding.SOLVE, a=_det_gradient)
def _det(a: Array) -> Array:
    return np.asarray(_signed_pivots(a).prod(-1))


@op(method=True, out=Out.EXACT, aliases=["linalg.slogdet"])
def slogdet(A: Tensor) -> SignedLog:
    """Computes the determinant's sign and `log |det|`, without overflow.

    A singular matrix gives 0 and -inf.
    """
    require_lapack(A, square=True)
    return SignedLog(*_slogdet.several([per_matrix(A), per_matrix(A, dtype=A.dtype.to_real())], A))


def _slogdet_gradient(grads: Sequence[Tensor], a: Tensor, result: Tensor) -> Tensor:
    grad_sign, grad_log = grads
    if a.dtype.is_complex:  # The sign rotates as the imaginary part of `log det` grows.
        grad_log = grad_log + 1j * (grad_sign * result.conj()).imag
    return grad_log[..., None, None] * unchecked_inverse(a).mH


@primitive(Rounding.SOLVE, a=_slogdet_gradient)
def _slogdet(a: Array) -> tuple[Array, Array]:
    pivots = _signed_pivots(a)
    signs = np.sign(pivots) if np.iscomplexobj(a) else np.nan_to_num(np.sign(pivots))
    return signs.prod(-1), np.log(np.abs(pivots)).sum(-1)


@op(method=True)
def logdet(input: Tensor) -> Tensor:
    """Computes `log det`, which is NaN where a real determinant is negative."""
    sign, size = slogdet(input)
    return sign.log() + size if input.dtype.is_complex else size.where(sign != -1, math.nan)
