"""Matrix norms, the condition number, and the two `norm` ops that also take vectors."""

from __future__ import annotations

import math

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import Out, op
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.linalg.inverse import inv_ex
from refflow.ops.linalg.matrices import require_lapack, require_matrices
from refflow.ops.linalg.svd import svdvals
from refflow.ops.linalg.vector_norms import norm_operand, vector_norm
from refflow.ops.rules.dims import as_tuple, reduced_shape, wrap_dims

_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


@op("linalg.", out=Out.EXACT)
def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Ints = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Computes a norm of the matrices in the two dims `dim`.

    "fro" is the 2-norm of the elements, and "nuc" the sum of the singular values. Order 2 is the
    largest singular value, 1 the largest absolute column sum, and inf the largest absolute row sum.
    The negative orders take the smallest instead.
    """
    require_matrices(input, "input")
    x, dims = norm_operand(input, dtype), wrap_dims(dim, input)
    if len(dims) != 2 or ord not in _ORDERS:
        raise RuntimeError(f"needs two dims and an order among {_ORDERS}, not {dim} and {ord!r}")
    if ord == "fro":
        return vector_norm(x, 2, dims, keepdim)
    matrices = x.movedim(dims, (-2, -1))
    if ord in ("nuc", 2, -2):
        sizes = svdvals(matrices)
    else:
        sizes = vector_norm(matrices, 1, -2 if ord in (1, -1) else -1)
    if ord in (-1, -2, -math.inf):
        norms = sizes.amin(-1)
    elif ord == "nuc" or not sizes.shape[-1]:  # The norm of an empty matrix is 0.
        norms = sizes.sum(-1)
    else:
        norms = sizes.amax(-1)
    return norms.reshape(reduced_shape(x.shape, dims, keepdim))


@op("linalg.norm", out=Out.EXACT)
def linalg_norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Computes `vector_norm` over one dim, or `matrix_norm` over two.

    Without `ord` it is always the 2-norm of the elements.
    """
    dims = tuple(range(input.ndim)) if dim is None else as_tuple(dim)
    if len(dims) not in (1, 2) and (ord is not None or dim is not None):
        raise RuntimeError(f"can take this norm over 1 or 2 dims, but not over {len(dims)}")
    if isinstance(ord, str) or (ord is not None and len(dims) == 2):
        return matrix_norm(input, ord, dims, keepdim, dtype=dtype)
    return vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)


@op(method=True, out=Out.EXACT)
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Computes a norm, by default the 2-norm.

    In this older op, a number `p` always means `vector_norm`, over any number of dims.

    >>> refflow.tensor([3.0, 4.0]).norm()
    tensor(5.)
    """
    if p is None or (p == "fro" and (dim is None or len(as_tuple(dim)) <= 2)):
        p = 2
    if isinstance(p, str):
        return linalg_norm(input, p, dim, keepdim, dtype=dtype)
    return vector_norm(input, p, dim, keepdim, dtype=dtype)


@op(out=Out.EXACT)
def frobenius_norm(input: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    """Returns the 2-norm over one or two dims."""
    if len(as_tuple(dim)) > 2:
        raise RuntimeError(f"dim must name at most 2 dims, not {dim}")
    return vector_norm(input, 2, dim, keepdim)


@op(out=Out.EXACT)
def nuclear_norm(input: Tensor, dim: Ints | bool = (-2, -1), keepdim: bool = False) -> Tensor:
    """Sums the singular values. `keepdim` may be passed in the position of `dim`."""
    if isinstance(dim, bool):
        return matrix_norm(input, "nuc", keepdim=dim)
    return matrix_norm(input, "nuc", dim, keepdim)


@op("linalg.", out=True)
def cond(input: Tensor, p: float | str | None = None) -> Tensor:
    """Computes the condition number `‖A‖ ‖A⁻¹‖` in a `matrix_norm`.

    For the default order 2, and for -2, `A` need not be square.
    """
    p = 2 if p is None else p
    require_lapack(input, "input", square=p not in (2, -2))
    if p not in _ORDERS:
        raise RuntimeError(f"p must be one of {_ORDERS}, not {p!r}")
    if not input.numel():
        return matrix_norm(input)
    if p in (2, -2, "nuc"):
        S = svdvals(input)
        if p == "nuc":
            return S.sum(-1) * S.reciprocal().sum(-1)
        return S[..., 0] / S[..., -1] if p == 2 else S[..., -1] / S[..., 0]
    inverse, info = inv_ex(input)
    return (matrix_norm(input, p) * matrix_norm(inverse, p)).where(info == 0, math.inf)
