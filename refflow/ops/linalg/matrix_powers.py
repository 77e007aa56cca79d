"""Powers of matrices and of vectors, and the matrix exponential."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.inverse import inv
from refflow.ops.linalg.matrices import identity, require_inexact, require_matrices, zeros_in_graph
from refflow.ops.rules.dims import at_least_1d
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like
from refflow.ops.shape.joining import cat


@op(method=True, out=Out.EXACT, in_float32=True, aliases=["linalg.matrix_power"])
def matrix_power(input: Tensor, n: int) -> Tensor:
    """Raises a matrix to the power `n`, by squaring. A negative `n` takes powers of the inverse."""
    require_matrices(input, "input", square=True)
    if n == 0:
        return (zeros_in_graph(input) + identity(input, input.shape[-1])).contiguous()
    if n == 1:
        return input.clone(memory_format=CONTIGUOUS)
    base = power = inv(input) if n < 0 else input
    for digit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if digit == "1" else power @ power
    return power


@op(method=True, aliases=["linalg.matrix_exp"], in_float32=True)
def matrix_exp(input: Tensor) -> Tensor:
    """Computes the matrix exponential `Σ Aᵏ / k!`.

    NaN or infinity in a matrix larger than 1 by 1 makes its whole result NaN.
    """
    require_matrices(input, "input", square=True)
    require_inexact(input)
    return (
        input.exp()
        if input.shape[-1] == 1
        else _matrix_exp(contiguous_like(input, input.shape), input)
    )


def _matrix_exp_gradient(grad: Tensor, a: Tensor) -> Tensor:
    """Uses that the derivative at `X` in direction `G` is the top right of `exp([X G; 0 X])`."""
    n = a.shape[-1]
    blocks = cat([cat([a.mH, grad], -1), cat([a.new_zeros(a.shape), a.mH], -1)], -2)
    return matrix_exp(blocks)[..., :n, n:]


@primitive(Rounding.SOLVE, a=_matrix_exp_gradient)
def _matrix_exp(a: Array) -> Array:
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    return np.where(is_finite, scipy.linalg.expm(np.where(is_finite, a, 0)), np.nan)


def _powers(x: Tensor, columns: int) -> Tensor:
    repeated = x.unsqueeze(-1).expand(*x.shape, max(columns - 1, 0))
    return cat([x.new_ones((*x.shape, min(columns, 1))), repeated], -1).cumprod(-1)


@op("linalg.vander")
def linalg_vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """Builds a Vandermonde matrix: the powers 0 to `N - 1` along a new last dim.

    Integers become int64.
    """
    if x.dtype is dtypes.bool or dtypes.accumulator(x.dtype) is not x.dtype:
        raise RuntimeError(f"x must be integers, or floats of 32 or 64 bits, not {x.dtype.name}")
    x = at_least_1d(x)
    if (columns := x.shape[-1] if N is None else N) < 2:
        raise RuntimeError(f"N must be at least 2, not {columns}")
    return _powers(x, columns)


@op()
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """Builds the Vandermonde matrix of one vector. By default the powers descend."""
    if x.ndim != 1 or (N or 0) < 0:
        raise RuntimeError(f"x must be 1D and N not negative, not {tuple(x.shape)} and {N}")
    powers = _powers(x, x.shape[0] if N is None else N)
    return powers if increasing else powers.flip(1)
