"""The norms of vectors, and the ops that scale by them."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.promotion import promote_types
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matrices import require_inexact, zeros_in_graph
from refflow.ops.reductions.sums import reduce, unsqueeze_reduced
from refflow.ops.rules.dims import reduced_dims, reduced_numel, replace_dim, wrap_dim
from refflow.ops.rules.transforms import may_be_differentiated


@op("linalg.", out=Out.EXACT)
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Computes the vector norm `(Σ |x|^ord)^(1/ord)`, without overflow in the powers.

    Order 0 counts the nonzero elements, and ±inf give the largest and the smallest `|x|`. The
    gradient is 0 at an element that is 0.

    >>> refflow.linalg.vector_norm(refflow.tensor([3.0, -4.0]), ord=1)
    tensor(7.)
    """
    x = norm_operand(x, dtype)
    dims = reduced_dims(dim, x)
    if (ord < 0 or ord == math.inf) and not reduced_numel(x.shape, dims):
        raise RuntimeError(
            f"the norm of order {ord:g} needs at least one element, but shape {tuple(x.shape)} "
            f"is empty in dims {dims}"
        )
    if math.isinf(ord):
        return x.abs().amax(dims, keepdim) if ord > 0 else x.abs().amin(dims, keepdim)
    return reduce(_vector_norm, x, dims, keepdim, x.dtype.to_real(), ord=float(ord))


def norm_operand(x: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    """Casts the operand of a norm. `dtype` may widen it, but not change its category."""
    require_inexact(x)
    if dtype and (dtype.category != x.dtype.category or promote_types(x.dtype, dtype) is not dtype):
        raise RuntimeError(f"dtype {dtype.name} is not a wider form of the input's, {x.dtype.name}")
    return x.to(dtype or x.dtype)


def norm_slope(x: Tensor, norm: Tensor, ord: float) -> Tensor:
    """Returns the derivative of a norm of finite order: `sgn(x) (|x| / norm)^(ord - 1)`."""
    if ord == 0:
        return zeros_in_graph(x)
    if ord == 1:
        return x.sgn()
    share = x / norm.where(norm != 0, 1)
    if ord == 2:
        return share
    # Elsewhere the power, or its derivative, may be infinite.
    counts = (x != 0) & (share != 0) & (norm != 0)
    return (x.sgn() * share.abs().where(counts, 1) ** (ord - 1)).where(counts, 0)


def _norm_gradient(grad: Tensor, x: Tensor, result: Tensor, dims: Shape, ord: float) -> Tensor:
    if ord == 0:
        return zeros_in_graph(x)
    if ord not in (1, 2):  # As in PyTorch, a norm of 0 blocks even an infinite gradient.
        grad = grad.masked_fill(result == 0, 0)
    return unsqueeze_reduced(grad, x._desc, dims) * norm_slope(
        x, unsqueeze_reduced(result, x._desc, dims), ord
    )


@primitive(Rounding.REDUCTION, x=_norm_gradient)
def _vector_norm(x: Array, *, dims: Shape, ord: float) -> Array:
    if ord == 0:
        return np.asarray((x != 0).sum(dims), np.float64)
    size = np.abs(x)
    peak = size.max(dims, keepdims=True, initial=0) if ord > 0 else size.min(dims, keepdims=True)
    unit = np.ldexp(0.5, np.frexp(peak)[1])  # A power of 2, so that scaling by it is exact.
    return unit * ((size / unit) ** ord).sum(dims, keepdims=True) ** (1 / ord)


@op(method=True, in_float32=True)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """Computes the `p`-norm of `input - other`, over all elements."""
    return vector_norm(input - other, p)


@op("nn.functional.", out=True, in_float32=True, rows=0)
def normalize(input: Tensor, p: float = 2.0, dim: Ints | None = 1, eps: float = 1e-12) -> Tensor:
    """Scales to unit length along `dim`: `input / max(‖input‖, eps)`, in the `p`-norm.

    >>> F.normalize(refflow.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """
    return input / vector_norm(input, p, dim, keepdim=True).clamp(min=eps)


@op(method=True, inplace=True, out=Out.EXACT, in_float32=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scales each slice along `dim` whose norm exceeds `maxnorm` by `maxnorm / (norm + 1e-7)`."""
    if input.ndim < 2:
        raise RuntimeError(f"input needs at least 2 dims, not shape {tuple(input.shape)}")
    if not (p > 0 and maxnorm >= 0):
        raise RuntimeError(f"p must be positive and maxnorm not negative, not {p} and {maxnorm}")
    others = replace_dim(range(input.ndim), wrap_dim(dim, input))
    # A slice with a NaN is not scaled, so its norm must stay out of the gradient.
    x = (
        input.masked_fill(input.isnan().any(others, True), 0)
        if may_be_differentiated(input)
        else input
    )
    norms = vector_norm(x, p, others, keepdim=True)
    scale = (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1)
    return (input * scale).contiguous()


@op()
def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    """Computes the norm of each slice along `dim`, shaped to broadcast.

    `dim=-1` means one norm of all elements.
    """
    if dim == -1:
        return vector_norm(v, pow)
    along = wrap_dim(dim, v)
    slices = v.movedim(along, 0).unsqueeze(-1).flatten(1)
    return vector_norm(slices, pow, 1).view(replace_dim([1] * v.ndim, along, v.shape[along]))
