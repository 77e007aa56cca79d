"""What the linear algebra ops share: checks, column-major results, and calls to LAPACK."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from refflow.core.dispatch.primitive import copy
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.core.tensor.storage import Array
from refflow.ops.creation.factories import eye
from refflow.ops.rules.dims import broadcast_shapes
from refflow.ops.rules.operands import constant, same_dtype
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.rules.transforms import any_true


class LinAlgError(RuntimeError):
    """A matrix lacks the property that an op needs of it."""


def require_inexact(x: Tensor, name: str = "input") -> None:
    if not x.dtype.is_inexact:
        raise RuntimeError(f"{name} must be floating point or complex, not {x.dtype.name}")


def require_matrices(x: Tensor, name: str = "A", square: bool = False) -> None:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrix" if square else "matrix"
        raise RuntimeError(f"{name} must be a {kind} or a batch of them, not {tuple(x.shape)}")


def require_lapack(x: Tensor, name: str = "A", square: bool = False) -> None:
    """Checks for matrices of a dtype that LAPACK supports: 32- or 64-bit, real or complex."""
    require_matrices(x, name, square)
    if not x.dtype.is_inexact or dtypes.accumulator(x.dtype) is not x.dtype:
        raise NotImplementedError(
            f"not implemented for {name} of dtype {x.dtype.name}: "
            "it must be 32- or 64-bit floating point"
        )


def system_shape(A: Tensor, B: Tensor, left: bool = True) -> Shape:
    """Checks a square system, and returns the shape of `X` in `A X = B` or `X A = B`."""
    require_lapack(A, square=True)
    require_matrices(B, "B")
    same_dtype(A=A, B=B)
    if A.shape[-1] != B.shape[-2 if left else -1]:
        raise RuntimeError(
            f"A of shape {tuple(A.shape)} and B of shape {tuple(B.shape)} do not fit "
            f"{'A X = B' if left else 'X A = B'}"
        )
    return (*broadcast_shapes(A.shape[:-2], B.shape[:-2]), *B.shape[-2:])


def column_major_meta(
    x: Tensor, shape: Shape | None = None, dtype: dtypes.dtype | None = None
) -> TensorMeta:
    """Describes a batch of column-major matrices, by default with the shape and dtype of `x`."""
    shape = x.shape if shape is None else shape
    rank = len(shape)
    columns_first = (rank - 2, rank - 1, *reversed(range(rank - 2)))
    return dense(shape, dtype or x.dtype, x.device, columns_first)


def column_major(x: Tensor) -> Tensor:
    return copy(column_major_meta(x), x)


def per_matrix(x: Tensor, *shape: int, dtype: dtypes.dtype | None = None) -> TensorMeta:
    """Describes a result of `shape`, by default one number, for each matrix of `x`."""
    return contiguous_like(x, (*x.shape[:-2], *shape), dtype)


def identity(x: Tensor, rows: int, columns: int | None = None) -> Tensor:
    """Returns an identity matrix with the dtype and device of `x`."""
    return eye(rows, rows if columns is None else columns, dtype=x.dtype, device=x.device)


def zeros_in_graph(x: Tensor) -> Tensor:
    """Returns zeros, even where `x` is NaN. Autograd gives `x` a gradient of zeros."""
    return x.where(constant(False, dtypes.bool), constant(0, x.dtype))


def lapack(routine: str, *operands: Array) -> Any:
    """Looks up a routine such as "getrf" for the operands' dtype. It takes one matrix at a time."""
    return scipy.linalg.get_lapack_funcs(routine, operands)


def raise_for_first(info: Array, problem: str) -> None:
    """Raises for the first matrix whose `info` is not 0.

    That number fills the `{}` in `problem`.
    """
    for batch in np.argwhere(info)[:1].tolist():
        which = f"matrix {tuple(batch)} of the batch" if batch else "the matrix"
        raise LinAlgError(f"{which} {problem.format(info[*batch])}")


def no_derivative() -> Tensor:
    """Raises, as the gradient of a primitive that has none in PyTorch either."""
    raise NotImplementedError("the derivative of this factorisation is not implemented")


def first_zero(diagonals: Array) -> Array:
    """Returns LAPACK's `info`: the position of the first 0 in the last axis, from 1, or else 0."""
    none = np.zeros((*diagonals.shape[:-1], 1), bool)
    return np.asarray(np.concatenate([none, diagonals == 0], -1).argmax(-1))


def mirrored(a: Array, upper: bool = False, hermitian: bool = True) -> Array:
    """Completes one triangle of `a` to a Hermitian or symmetric matrix."""
    triangle = np.triu(a, 1) if upper else np.tril(a, -1)
    diagonal = np.where(np.eye(a.shape[-1], dtype=bool), a.real if hermitian else a, 0)
    return np.asarray(triangle + diagonal + (triangle.conj() if hermitian else triangle).mT)


def safe_divide(numerator: Tensor, gap: Tensor) -> Tensor:
    """Divides with 0/0 = 0, since repeated values are harmless if the loss ignores
    their vectors.
    """
    return numerator / gap.where((gap != 0) | (numerator != 0), 1)


def require_free_phase(turn: Tensor) -> None:
    """Raises if the loss depends on the phase of complex vectors, which is arbitrary.

    `turn` is the derivative with respect to each phase. The tolerance of 0.01 is PyTorch's.
    """
    if turn.dtype.is_complex and any_true(turn.imag.abs() > 0.01):
        raise RuntimeError("the loss depends on the phase of the vectors, which is arbitrary")


@contextmanager
def converging() -> Iterator[None]:
    """Converts NumPy's failure to converge into the exception class that PyTorch raises."""
    try:
        yield
    except np.linalg.LinAlgError:
        raise LinAlgError("the iteration did not converge: does a matrix hold NaN?") from None
