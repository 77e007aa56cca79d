"""Matrix inverses."""

from __future__ import annotations

import numpy as np

from refflow.core import dtypes
from refflow.core.layout import dense
from refflow.core.op import op
from refflow.core.primitive import Kind, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.deferred import scipy


class LinAlgError(RuntimeError):
    """A matrix lacks the property that an op needs of it."""


@op("linalg.", out=True)
def inv(A: Tensor) -> Tensor:
    """The inverse of each square matrix, in column-major order as LAPACK leaves it.

    A matrix is singular, which is an error, when elimination in its own dtype meets an exact 0.
    """
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise RuntimeError(f"A must be a square matrix or a batch of them, not {tuple(A.shape)}")
    if not A.dtype.is_inexact or dtypes.accumulator(A.dtype) is not A.dtype:
        raise RuntimeError(f"A must be 32- or 64-bit floating point, not {A.dtype.name}")
    columns_first = (A.ndim - 2, A.ndim - 1, *reversed(range(A.ndim - 2)))
    return _inv(dense(A.shape, A.dtype, A.device, columns_first), A, stated=A.dtype)


@primitive(Kind.SOLVES, a=lambda grad, result: -result.mH @ grad @ result.mH)
def _inv(a: Array, *, stated: dtypes.dtype) -> Array:
    for matrices in (a.astype(stated.numpy), a):
        _, upper = scipy.linalg.lu(matrices, permute_l=True, check_finite=False)
        for *batch, pivot in np.argwhere(upper.diagonal(0, -2, -1) == 0)[:1].tolist():
            which = f"matrix {tuple(batch)} of the batch" if batch else "the matrix"
            raise LinAlgError(f"{which} is singular: its pivot {pivot} is zero")
    return np.linalg.inv(a)


@op(method=True, out=True)
def inverse(input: Tensor) -> Tensor:
    """`linalg.inv`, under its old name."""
    return inv(input)
