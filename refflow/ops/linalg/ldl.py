"""Bunch and Kaufman's factorisation of a symmetric or Hermitian matrix, `A = M D Mᵀ`.

`D` has blocks of order 1 and 2, and `M` is a unit triangle with its rows exchanged. LAPACK packs
both into a lower triangle. A positive pivot stands for a block of order 1, and two negative ones
for a block of order 2.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Category
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.inverse import unchecked_solve
from refflow.ops.linalg.matrices import (
    column_major_meta,
    lapack,
    mirrored,
    no_derivative,
    per_matrix,
    raise_for_first,
    require_lapack,
    system_shape,
)


class PackedLDL(NamedTuple):
    LD: Tensor
    pivots: Tensor


class CheckedLDL(NamedTuple):
    LD: Tensor
    pivots: Tensor
    info: Tensor


@op("linalg.", out=Out.EXACT)
def ldl_factor_ex(
    input: Tensor, *, hermitian: bool = False, check_errors: bool = False
) -> CheckedLDL:
    """Computes `linalg.ldl_factor`, and returns an `info` code instead of raising.

    `info` is the position of the first zero block, counted from 1, or 0 if there is none.
    """
    require_lapack(input, square=True)
    pivots = per_matrix(input, input.shape[-1], dtype=dtypes.int32)
    results = column_major_meta(input), pivots, per_matrix(input, dtype=dtypes.int32)
    return CheckedLDL(*_ldl_factor.several(results, input, hermitian=hermitian, check=check_errors))


@primitive(Rounding.SOLVE, a=no_derivative)
def _ldl_factor(a: Array, *, hermitian: bool, check: bool) -> tuple[Array, Array, Array]:
    if not a.size:
        return a, np.zeros(a.shape[:-1], int), np.zeros(a.shape[:-2], int)
    routine = lapack("hetrf" if hermitian and np.iscomplexobj(a) else "sytrf", a)
    factor = np.vectorize(lambda a: routine(a, lower=True), signature="(n,n)->(n,n),(n),()")
    packed, pivots, info = factor(np.tril(a))
    if check:
        raise_for_first(info, "is singular: its pivot {} is zero")
    return packed, pivots, info


@op("linalg.", out=Out.EXACT)
def ldl_factor(input: Tensor, *, hermitian: bool = False) -> PackedLDL:
    """Computes the packed LDL factors and pivots from the lower triangle. There is no gradient."""
    packed, pivots, _ = ldl_factor_ex(input, hermitian=hermitian, check_errors=True)
    return PackedLDL(packed, pivots)


@op("linalg.", out=Out.EXACT)
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """Solves `A X = B`, given `linalg.ldl_factor(A)`. There is no gradient for `LD`."""
    system_shape(LD, B)
    if pivots.shape != LD.shape[:-1] or pivots.dtype.category is not Category.INTEGER:
        raise RuntimeError(
            f"pivots must be integers of shape {tuple(LD.shape[:-1])}, "
            f"not {pivots.dtype.name} {tuple(pivots.shape)}"
        )
    M, D = _ldl_unpack.several([column_major_meta(LD)] * 2, LD, pivots, hermitian=hermitian)
    return unchecked_solve(M.mH if hermitian else M.mT, unchecked_solve(D, unchecked_solve(M, B)))


def unpack(packed: Array, pivots: Array, hermitian: bool) -> tuple[Array, Array]:
    """Unpacks `M` and `D` of one matrix."""
    n = len(packed)
    M, D = np.eye(n, dtype=packed.dtype), np.zeros_like(packed)
    start = 0
    while start < n:
        stop = start + (1 if pivots[start] > 0 else 2)
        other = abs(int(pivots[start])) - 1
        if stop > n or not 0 <= other < n or pivots[stop - 1] != pivots[start]:
            raise RuntimeError(f"pivot {pivots[start]} at place {start} does not fit order {n}")
        M[:, [stop - 1, other]] = M[:, [other, stop - 1]]
        M[:, start:stop] += M[:, stop:] @ packed[stop:, start:stop]
        D[start:stop, start:stop] = packed[start:stop, start:stop]
        start = stop
    return M, mirrored(D, hermitian=hermitian)


@primitive(Rounding.SOLVE, packed=no_derivative)
def _ldl_unpack(packed: Array, pivots: Array, *, hermitian: bool) -> Any:
    each = np.vectorize(partial(unpack, hermitian=hermitian), signature="(n,n),(n)->(n,n),(n,n)")
    return each(packed, pivots)
