"""Triangular systems, which the other solvers reduce their systems to."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matrices import column_major, column_major_meta, system_shape


class TriangularSolution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@op("linalg.", out=Out.EXACT)
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Solves `A X = B`, or `X A = B` if `left` is false, for a triangular `A`.

    Only one triangle of `A` is read, and with `unitriangular` its diagonal is assumed to be ones. A
    0 on the diagonal gives inf or NaN.
    """
    result = column_major_meta(A, system_shape(A, B, left))
    return _solve_triangular(result, A, B, upper=upper, left=left, unit=unitriangular)


def _solve_triangular_gradients(
    grad: Tensor, a: Tensor, result: Tensor, upper: bool, left: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    grad_b = solve_triangular(a.mH, grad, upper=not upper, left=left, unitriangular=unit)
    grad_a = -(grad_b @ result.mH if left else result.mH @ grad_b)
    return grad_a.triu(int(unit)) if upper else grad_a.tril(-int(unit)), grad_b


@primitive(Rounding.SOLVE, gradients=_solve_triangular_gradients)
def _solve_triangular(a: Array, b: Array, *, upper: bool, left: bool, unit: bool) -> Array:
    trsm = scipy.linalg.get_blas_funcs("trsm", (a, b))

    def solve(a: Array, b: Array) -> Any:
        return trsm(1, a, b, side=not left, lower=not upper, diag=unit)

    return np.asarray(np.vectorize(solve, signature="(k,k),(m,n)->(m,n)")(a, b))


@op(method=True, out=Out.EXACT, one_node=True)
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> TriangularSolution:
    """Computes `linalg.solve_triangular` in its old form: `B` is first, and `A` is returned too."""
    shape = (*system_shape(A, input)[:-2], *A.shape[-2:])
    matrix = A.mT if transpose else A
    solution = solve_triangular(
        matrix, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return TriangularSolution(solution, column_major(A.expand(shape)))
