"""The Cholesky factorisation of a positive definite matrix, `A = L Lᴴ`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matrices import (
    column_major_meta,
    first_zero,
    lapack,
    per_matrix,
    raise_for_first,
    require_lapack,
    system_shape,
)
from refflow.ops.linalg.triangular import solve_triangular


class CheckedCholesky(NamedTuple):
    L: Tensor
    info: Tensor


@op("linalg.", out=Out.EXACT)
def cholesky_ex(
    input: Tensor, *, upper: bool = False, check_errors: bool = False
) -> CheckedCholesky:
    """Computes `linalg.cholesky`, and returns an `info` code instead of raising.

    `info` is the order of the first leading minor that is not positive, or 0. Where it is not 0,
    the factor is incomplete and meaningless.
    """
    require_lapack(input, square=True)
    results = column_major_meta(input), per_matrix(input, dtype=dtypes.int32)
    return CheckedCholesky(*_cholesky.several(results, input, upper=upper, check=check_errors))


def _cholesky_gradient(grad: Tensor, result: Tensor, upper: bool) -> Tensor:
    L, grad_L = (result.mH, grad.mH) if upper else (result, grad)
    projected = L.mH @ grad_L
    hermitian = (projected.tril() + projected.tril(-1).mH) / 2
    from_the_left = solve_triangular(L.mH, hermitian, upper=True)
    return solve_triangular(L, from_the_left, upper=False, left=False)


@primitive(Rounding.SOLVE, a=_cholesky_gradient)
def _cholesky(a: Array, *, upper: bool, check: bool) -> tuple[Array, Array]:
    def factor(a: Array) -> Any:
        triangle, info = lapack("potrf", a)(a, lower=not upper)
        # Some LAPACK builds do not report NaN.
        nans = np.flatnonzero(np.isnan(triangle.diagonal()))
        return triangle, info or (nans[0] + 1 if nans.size else 0)

    if not a.size:
        return a, np.zeros(a.shape[:-2], int)
    triangles, info = np.vectorize(factor, signature="(n,n)->(n,n),()")(a)
    if check:
        raise_for_first(info, "is not positive-definite: see its leading minor of order {}")
    return triangles, info


@op("linalg.cholesky", out=Out.EXACT)
def linalg_cholesky(input: Tensor, *, upper: bool = False) -> Tensor:
    """Computes the lower triangular `L` with a positive diagonal and `A = L Lᴴ`.

    With `upper` it returns `Lᴴ`. Only that triangle of `A` is read. `A` is assumed to be Hermitian,
    and so its gradient is Hermitian too.
    """
    return cholesky_ex(input, upper=upper, check_errors=True).L


@op(method=True, out=True)
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """Computes `linalg.cholesky`, under its old name."""
    return linalg_cholesky(input, upper=upper)


@op(method=True, out=True)
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """Solves `A X = input`, given the Cholesky factor of `A` as `input2`.

    Only the factor's own triangle is read, but its gradient is that of a full `L` in `L Lᴴ`.
    """
    result = column_major_meta(input, system_shape(input2, input))
    return _cholesky_solve(result, input2.mH if upper else input2, input)


def _cholesky_solve_gradients(grad: Tensor, L: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    grad_b = cholesky_solve(grad, L)
    if 2 * result.shape[-1] < L.shape[-1]:  # With few columns, no two squares are multiplied.
        return -grad_b @ (result.mH @ L) - result @ (grad_b.mH @ L), grad_b
    grad_a = -grad_b @ result.mH
    return (grad_a + grad_a.mH) @ L, grad_b


@primitive(Rounding.SOLVE, gradients=_cholesky_solve_gradients)
def _cholesky_solve(L: Array, b: Array) -> Array:
    def solve(L: Array, b: Array) -> Any:
        return lapack("potrs", L)(L, b, lower=True)[0]

    return np.asarray(np.vectorize(solve, signature="(n,n),(n,k)->(n,k)")(L, b))


@op(method=True, out=True)
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """Computes the inverse of `A` from its Cholesky factor. A 0 on the diagonal raises an error."""
    require_lapack(input, "input", square=True)
    return _cholesky_inverse(column_major_meta(input, input.shape), input.mH if upper else input)


def _cholesky_inverse_gradient(grad: Tensor, L: Tensor, result: Tensor) -> Tensor:
    return -result @ (grad + grad.mH) @ result @ L


@primitive(Rounding.SOLVE, L=_cholesky_inverse_gradient)
def _cholesky_inverse(L: Array) -> Array:
    def invert(L: Array) -> Any:
        return lapack("potri", L)(L, lower=True)[0]

    raise_for_first(
        first_zero(L.diagonal(0, -2, -1)), "is singular: element {} of its diagonal is zero"
    )
    if L.dtype.kind == "c":  # LAPACK needs a real diagonal, and a column's phase cancels in L Lᴴ.
        L = L * np.exp(-1j * np.angle(L.diagonal(0, -2, -1)))[..., None, :]
    lower = np.tril(np.vectorize(invert, signature="(n,n)->(n,n)")(L))
    return np.asarray(lower + np.tril(lower, -1).conj().mT)
