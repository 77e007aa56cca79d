"""Gaussian elimination with row exchanges, `A = P L U`.

LAPACK packs `L`, without its diagonal of ones, and `U` into one matrix. It gives `P` as pivots:
step `i` exchanged row `i` with row `pivots[i]`, both counted from 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.creation.ranges import arange
from refflow.ops.linalg.matrices import (
    column_major,
    column_major_meta,
    first_zero,
    identity,
    lapack,
    per_matrix,
    raise_for_first,
    require_lapack,
    require_matrices,
    system_shape,
    zeros_in_graph,
)
from refflow.ops.linalg.triangular import solve_triangular
from refflow.ops.rules.batching import LEADING_DIMS
from refflow.ops.rules.dims import broadcast_shapes
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.joining import cat

SINGULAR = "is singular: its pivot {} is zero"


class PackedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor


class CheckedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


class UnpackedLU(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


def eliminate(a: Array) -> tuple[Array, Array]:
    """Returns the packed factors, and the pivots counted from 0."""
    if not a.size:
        return a, np.zeros((*a.shape[:-2], min(a.shape[-2:])), int)
    getrf = lapack("getrf", a)
    packed, pivots = np.vectorize(lambda a: getrf(a)[:2], signature="(m,n)->(m,n),(k)")(a)
    return packed, pivots


def zero_pivot(A: Tensor, check: bool) -> Tensor:
    """Returns the `info` of each matrix. With `check`, a singular one raises an error."""
    return _zero_pivot(per_matrix(A, dtype=dtypes.int32), A, check=check)


@primitive(Rounding.EXACT)
def _zero_pivot(a: Array, *, check: bool) -> Array:
    """A matrix is singular if elimination meets an exact 0, in its own dtype or in float64."""
    info = first_zero(eliminate(a)[0].diagonal(0, -2, -1))
    if (wide := np.promote_types(a.dtype, np.float64)) != a.dtype:
        info = np.where(info, info, _zero_pivot.body(a.astype(wide), check=False))
    if check:
        raise_for_first(info, SINGULAR)
    return info


def _require_pivoting(A: Tensor, pivot: bool) -> None:
    require_lapack(A)
    if not pivot:
        raise NotImplementedError("LU without pivoting is not implemented")


def _factor_metas(A: Tensor) -> tuple[TensorMeta, TensorMeta]:
    return column_major_meta(A), per_matrix(A, min(A.shape[-2:]), dtype=dtypes.int32)


def _factors(A: Tensor, pivot: bool) -> PackedLU:
    _require_pivoting(A, pivot)
    return PackedLU(*_lu_factor.several(_factor_metas(A), A))


def _lu_gradient(grad: Tensor, results: Sequence[Tensor]) -> Tensor:
    packed, pivots = results[:2]
    (m, n), k = packed.shape[-2:], pivots.shape[-1]
    L, U = _triangles(packed)
    grad_L, grad_U = grad[..., :k].tril(-1), grad[..., :k, :].triu()
    balance = L.mH @ grad_L - grad_U @ U.mH

    def undo_L(x: Tensor) -> Tensor:
        return solve_triangular(L[..., :k, :].mH, x, upper=True, unitriangular=True)

    def undo_U(x: Tensor) -> Tensor:
        return solve_triangular(U[..., :k].mH, x, upper=False, left=False)

    if m <= n:
        permuted = undo_L(grad_U + undo_U(balance.tril(-1)) @ identity(grad, k, n))
    else:
        permuted = undo_U(
            grad_L - cat([undo_L(balance.triu()), zeros_in_graph(grad_L[..., k:, :])], -2)
        )
    return _rows(permuted, _row_order(pivots, m).argsort(dim=-1))


@primitive(Rounding.SOLVE, a=_lu_gradient)
def _lu_factor(a: Array) -> tuple[Array, Array]:
    packed, pivots = eliminate(a)
    return packed, pivots + 1


@decomposition(
    lambda a, check: (*_factor_metas(a), per_matrix(a, dtype=dtypes.int32)), a=_lu_gradient
)
def _checked_lu(a: Tensor, *, check: bool) -> tuple[Tensor, ...]:
    """Returns the factors, the pivots and the `info`. A kernel gets all from one elimination."""
    return *_factors(a, True), zero_pivot(a, check)


def _triangles(packed: Tensor) -> tuple[Tensor, Tensor]:
    m, k = packed.shape[-2], min(packed.shape[-2:])
    L = packed[..., :k].tril(-1) + identity(packed, m, k)
    return L.contiguous(), packed[..., :k, :].triu().contiguous()


def _row_order(pivots: Tensor, rows: int) -> Tensor:
    """Returns which row of `A` each row of `L U` is."""
    if pivots.dtype is not dtypes.int32:
        raise RuntimeError(f"pivots must be int32, not {pivots.dtype.name}")
    return _pivots_to_order(
        contiguous_like(pivots, (*pivots.shape[:-1], rows), dtypes.int64), pivots, rows=rows
    )


@primitive(Rounding.EXACT)
def _pivots_to_order(pivots: Array, *, rows: int) -> Array:
    if (wrong := pivots[(pivots < 1) | (pivots > rows)]).size:
        raise RuntimeError(f"pivots must be from 1 to {rows}, but one is {wrong[0]}")
    order = np.tile(np.arange(rows), (math.prod(pivots.shape[:-1]), 1))
    each = np.arange(len(order))
    for row, other in enumerate(pivots.reshape(len(order), pivots.shape[-1]).T - 1):
        order[each, row], order[each, other] = order[each, other], order[each, row]
    return order


def _rows(x: Tensor, order: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, (*order.shape, 1))
    return x.expand(shape).gather(-2, order.unsqueeze(-1).expand(shape))


def _require_pivots(packed: Tensor, pivots: Tensor) -> None:
    if pivots.shape != (wanted := (*packed.shape[:-2], min(packed.shape[-2:]))):
        raise RuntimeError(f"pivots must have shape {wanted}, not {tuple(pivots.shape)}")


@op("linalg.", out=Out.EXACT)
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> CheckedLU:
    """Computes `linalg.lu_factor`, and returns an `info` code instead of raising.

    `info` is the position of the first 0 on the diagonal of `U`, counted from 1, or 0 if there is
    none.
    """
    _require_pivoting(A, pivot)
    return CheckedLU(*_checked_lu(A, check=check_errors))


@op("linalg.", out=Out.EXACT)
def lu_factor(A: Tensor, *, pivot: bool = True) -> PackedLU:
    """Computes `L` and `U`, packed in one matrix, and the pivots.

    A 0 on the diagonal of `U` raises an error.
    """
    packed, pivots, _ = lu_factor_ex(A, pivot=pivot, check_errors=True)
    return PackedLU(packed, pivots)


@op(out=True)
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """Computes `linalg.lu_factor_ex` in its old form, which returns `info` only on request."""
    return lu_factor_ex(A, pivot=pivot) if get_infos else tuple(_factors(A, pivot))


@op("Tensor.lu")
def _lu_method(self: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """Computes `lu`, and returns a plain tuple."""
    return tuple(lu(self, pivot, get_infos))


@op("linalg.lu", out=Out.EXACT, one_node=True)
def linalg_lu(A: Tensor, *, pivot: bool = True) -> UnpackedLU:
    """Factorises a matrix of any shape as `A = P L U`.

    Each pivot is the largest remaining element of its column, by `|re| + |im|`.
    """
    return lu_unpack(*_factors(A, pivot))


@op(out=Out.EXACT, one_node=True)
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> UnpackedLU:
    """Unpacks the result of `linalg.lu_factor` into `P`, `L` and `U`.

    Those not requested are empty.
    """
    require_matrices(LU_data, "LU_data")
    P, L, U = (LU_data.new_empty(0) for _ in range(3))
    if unpack_pivots:
        _require_pivots(LU_data, LU_pivots)
        m = LU_data.shape[-2]
        rows = arange(m, device=LU_data.device).unsqueeze(1)
        P = (rows == _row_order(LU_pivots, m).unsqueeze(-2)).to(LU_data.dtype).contiguous()
    if unpack_data:
        L, U = _triangles(LU_data)
    return UnpackedLU(P, L, U)


@op("linalg.lu_solve", out=Out.EXACT)
def linalg_lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """Solves `A X = B`, or `X A = B` if `left` is false, given `linalg.lu_factor(A)`.

    With `adjoint`, `Aᴴ` takes the place of `A`.
    """
    system_shape(LU, B, left)
    _require_pivots(LU, pivots)
    if not left:
        return linalg_lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH.resolve_conj()
    order = _row_order(pivots, LU.shape[-1])
    if not adjoint:
        halfway = solve_triangular(LU, _rows(B, order), upper=False, unitriangular=True)
        return solve_triangular(LU, halfway, upper=True)
    halfway = solve_triangular(LU.mH, B, upper=False)
    permuted = solve_triangular(LU.mH, halfway, upper=True, unitriangular=True)
    return column_major(_rows(permuted, order.argsort(dim=-1)))


@op(method=True, out=Out.EXACT)
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """Computes `linalg.lu_solve` in its old form, with `B` first."""
    return linalg_lu_solve(LU_data, LU_pivots, input)


LEADING_DIMS.update([_zero_pivot, _pivots_to_order])
