"""Distances and angles between vectors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.promotion import result_type
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matrices import require_matrices, zeros_in_graph
from refflow.ops.linalg.vector_norms import norm_slope, normalize, vector_norm
from refflow.ops.rules.batching import LEADING_DIMS
from refflow.ops.rules.blocks import cat_pieces, narrow_to_piece, pieces
from refflow.ops.rules.dims import broadcast_shapes
from refflow.ops.rules.operands import FLOATS, require, same_dtype
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.diagonals import triu_indices

_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
_FEW_ROWS = 25  # With more rows than this, the first mode uses a matrix product.


@op(aliases=["nn.functional.pairwise_distance"], in_float32=True, rows=1)
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """Computes the `p`-norm of `x1 - x2 + eps` along the last dim. Integers become floats."""
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@op(aliases=["nn.functional.cosine_similarity"], in_float32=True, rows=0)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Computes `x1 · x2 / (max(‖x1‖, eps) · max(‖x2‖, eps))` along `dim`.

    >>> F.cosine_similarity(refflow.tensor([1.0, 0.0]), refflow.tensor([1.0, 1.0]), dim=0)
    tensor(0.7071)
    """
    dtype = result_type(x1, x2)
    if not dtype.is_floating_point:
        raise RuntimeError(f"x1 and x2 must promote to floating point, not to {dtype.name}")
    if eps < 0:
        raise RuntimeError(f"eps must not be negative, but is {eps}")
    shape = broadcast_shapes(x1.shape, x2.shape)
    first, second = (normalize(x.to(dtype).expand(shape), 2, dim, eps) for x in (x1, x2))
    return (first * second).sum(dim)


@op()
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """Computes the `p`-norm distance between each row of `x1` and each row of `x2`.

    The batch dims broadcast. Distances are always computed from differences, so that of a row to
    itself is 0. `compute_mode` only says whether the gradient may use a matrix product, which is
    faster and less accurate.

    >>> refflow.cdist(refflow.tensor([[0.0, 0.0]]), refflow.tensor([[3.0, 4.0], [1.0, 0.0]]))
    tensor([[5., 1.]])
    """
    if compute_mode not in _MODES:
        raise ValueError(f"compute_mode must be one of {_MODES}, not {compute_mode!r}")
    require_matrices(x1, "x1")
    require_matrices(x2, "x2")
    same_dtype(x1=x1, x2=x2)
    require(x1.dtype, FLOATS, "x1")
    if x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(
            f"x1 and x2 must have as many columns, not {x1.shape[-1]} and {x2.shape[-1]}"
        )
    if not p >= 0:
        raise RuntimeError(f"p must not be negative, but is {p}")
    rows = x1.shape[-2], x2.shape[-2]
    may_multiply = (max(rows) > _FEW_ROWS, True, False)[_MODES.index(compute_mode)]
    result = contiguous_like(x1, (*broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), *rows))
    return _cdist(result, x1, x2, p=float(p), dims=(-1,), by_product=p == 2 and may_multiply)


def _cdist_gradient(
    grad: Tensor, x: Tensor, y: Tensor, result: Tensor, p: float, by_product: bool
) -> Tensor:
    if by_product or x.is_meta or not x.shape[-1]:
        weights = (grad / result.where(result != 0, 1)).where(result != 0, 0)
        return x * weights.sum(-1, keepdim=True) - weights @ y
    gradient: Tensor = _cdist_backward(grad, x, y, result, p=p)
    return gradient


@decomposition(lambda grad, x, y, result, p: contiguous_like(x, (*result.shape[:-1], x.shape[-1])))
def _cdist_backward(grad: Tensor, x: Tensor, y: Tensor, result: Tensor, *, p: float) -> Tensor:
    """Computes the gradient of `x` from the differences of the rows."""

    def of_columns(run: slice) -> Tensor:
        gap = narrow_to_piece(x, -1, run).unsqueeze(-2) - narrow_to_piece(y, -1, run).unsqueeze(-3)
        shares, norm = grad.unsqueeze(-1), result.unsqueeze(-1)
        if p == 0:
            return zeros_in_graph(gap).sum(-2)
        if p == math.inf:
            return (shares * gap.sign()).where(gap.abs() == norm, 0).sum(-2)
        return (shares * norm_slope(gap, norm, p)).sum(-2)

    # A few columns are taken at a time, since all the differences would be far larger than the
    # result.
    width, room = x.shape[-1], result.numel() + x.numel() + y.numel()
    terms = 2 * result.numel() * width  # The differences and their derivatives.
    return cat_pieces([*map(of_columns, pieces(x, width, terms, room))], -1)


@primitive(
    Rounding.REDUCTION,
    x=_cdist_gradient,
    y=lambda grad, x, y, result, p, by_product: _cdist_gradient(
        grad.mT, y, x, result.mT, p, by_product
    ),
)
def _cdist(x: Array, y: Array, *, p: float, dims: Shape, by_product: bool) -> Array:
    def between(x: Array, y: Array) -> Any:
        if p == 0:  # SciPy gives the fraction of the columns that differ, not their count.
            return np.rint(scipy.spatial.distance.cdist(x, y, "hamming") * x.shape[-1])
        return scipy.spatial.distance.cdist(x, y, "minkowski", p=p)

    if not x.shape[-1]:
        return x @ y.mT
    return np.asarray(np.vectorize(between, signature="(m,k),(n,k)->(m,n)")(x, y))


LEADING_DIMS.add(_cdist)


@op(aliases=["nn.functional.pdist"])
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """Computes the distances between all pairs of rows: `cdist` above its diagonal, flattened."""
    if input.ndim != 2:
        raise RuntimeError(f"input must be 2D, not of shape {tuple(input.shape)}")
    n = input.shape[0]
    rows, columns = triu_indices(n, n, 1, device=input.device).unbind()
    return cdist(input, input, p, "donot_use_mm_for_euclid_dist")[rows, columns]
