"""Products other than `matmul`: fused with an addition, outer, cross and chained."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from refflow.core.dispatch.op import Out, call_in_float32, op
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.promotion import result_type
from refflow.ops.linalg.matmul import bmm, dot, mismatch, mm, mv, rows
from refflow.ops.linalg.matrices import require_inexact, zeros_in_graph
from refflow.ops.nn.linear import linear
from refflow.ops.rules.blocks import cat_pieces, narrow_to_piece, pieces
from refflow.ops.rules.dims import broadcasts_to
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    checked_constant,
    require,
    same_dtype,
    widened,
)
from refflow.ops.shape.joining import stack


def _scaled(x: Tensor, factor: Number, name: str) -> Tensor:
    """Multiplies `x` by a factor.

    As in BLAS, a factor of 0 ignores `x`. For integers the factor is truncated.
    """
    if factor == 0:
        return zeros_in_graph(x)
    return x if factor == 1 else x * checked_constant(factor, x.dtype, name)


def _require_broadcast(input: Tensor, shape: Shape) -> None:
    if not broadcasts_to(input.shape, shape):
        raise RuntimeError(
            f"input of shape {tuple(input.shape)} does not broadcast to the product's shape, "
            f"{tuple(shape)}"
        )


def _added(input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    same_dtype(input=input, product=product)
    _require_broadcast(input, product.shape)
    return _scaled(product, alpha, "alpha") + _scaled(input, beta, "beta")


def _added_product(
    multiply: Callable[[Tensor, Tensor], Tensor],
    input: Tensor,
    operands: tuple[Tensor, Tensor],
    beta: Number,
    alpha: Number,
) -> Tensor:
    def formula(input: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return _added(input, multiply(a, b), beta, alpha)

    result: Tensor = call_in_float32(formula, (input, *operands), {})
    return result


def _is_layer(bias: Tensor, x: Tensor, weight: Tensor, beta: Number, alpha: Number) -> bool:
    """Whether `beta · bias + alpha · (x @ weight.T)` is what `linear` computes in one pass."""
    fits = weight.ndim == 2 and (*bias._desc.shape, *x._desc.shape[-1:]) == weight._desc.shape
    return fits and beta == alpha == 1 and bias.dtype is x.dtype is weight.dtype


@op(method=True, inplace=True, out=Out.EXACT)
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Computes `beta · input + alpha · (mat1 @ mat2)`.

    A term whose factor is 0 is ignored, even if it holds NaN.
    """
    if mat1.ndim == mat2.ndim == 2 and _is_layer(input, mat1, weight := mat2.t(), beta, alpha):
        return linear(mat1, weight, input)
    return _added_product(mm, input, (mat1, mat2), beta, alpha)


@op(method=True, inplace=True, out=Out.EXACT, aliases=["addmv_"])
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Computes `beta · input + alpha · (mat @ vec)`. See `addmm`."""
    if vec.ndim == 1 and _is_layer(input, vec, mat, beta, alpha):
        return linear(vec, mat, input)
    return _added_product(mv, input, (mat, vec), beta, alpha)


@op(method=True, inplace=True, out=Out.EXACT, in_float32=True, rows=2)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Computes `beta · input + alpha · (batch1 @ batch2)` for a batch. See `addmm`."""
    return _added(input, bmm(batch1, batch2), beta, alpha)


@op(method=True, inplace=True, out=Out.EXACT, in_float32=True)
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Computes `beta · input + alpha · Σ batch1[i] @ batch2[i]`. See `addmm`."""
    if (batch1.ndim, batch2.ndim) != (3, 3) or batch1.shape[::2] != batch2.shape[:2]:
        raise mismatch(batch1, batch2)
    side_by_side, stacked = batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1)
    return _added(input, mm(side_by_side, stacked), beta, alpha)


@op(method=True, inplace=True, out=True)
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Computes `beta · input + alpha · outer(vec1, vec2)`.

    Unlike `addmm`, it promotes and takes bools.
    """
    dtype = result_type(input, vec1, vec2)
    for name, factor in {"beta": beta, "alpha": alpha}.items():
        is_misplaced_bool = isinstance(factor, bool) and dtype is not dtypes.bool
        if is_misplaced_bool or not (dtype.is_inexact or isinstance(factor, int)):
            raise RuntimeError(
                f"{name} {factor} cannot be used with a result of dtype {dtype.name}"
            )
    _require_vectors(vec1, vec2)
    column, row = vec1.to(dtype).unsqueeze(1), vec2.to(dtype)
    _require_broadcast(input, (len(column), len(row)))
    if dtype is dtypes.bool:
        return _scaled(input, beta, "beta") + column * row * checked_constant(alpha, dtype, "alpha")
    start = input.to(dtype)
    start = start if beta == 1 else _scaled(widened(start), beta, "beta")
    return start.addcmul(column, row, value=alpha).to(dtype)


def _require_vectors(a: Tensor, b: Tensor) -> None:
    if (a.ndim, b.ndim) != (1, 1):
        raise RuntimeError(
            f"needs two 1D tensors, not shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )


@op(method=True, out=True, aliases=["ger"])
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Computes the outer product `input[i] · vec2[j]`.

    Dtypes are promoted, and neither vector is conjugated.

    >>> refflow.outer(refflow.tensor([1, 2]), refflow.tensor([1, 10]))
    tensor([[ 1, 10],
            [ 2, 20]])
    """
    _require_vectors(input, vec2)
    return input.unsqueeze(1) * vec2


@op(method=True, out=Out.DISJOINT)
def kron(input: Tensor, other: Tensor) -> Tensor:
    """Computes the Kronecker product, in which each element `a` of `input` becomes `a · other`."""
    rank = max(input.ndim, other.ndim)
    blocks, within = ((1,) * (rank - x.ndim) + tuple(x.shape) for x in (input, other))
    left = input.reshape([size for block in blocks for size in (block, 1)])
    right = other.reshape([size for each in within for size in (1, each)])
    return (left * right).reshape([a * b for a, b in zip(blocks, within, strict=True)])


@op(method=True, out=Out.EXACT)
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """Computes the dot product of two vectors, with `input` conjugated."""
    return dot(input.conj(), other)


@op("linalg.", out=Out.EXACT, in_float32=True, rows=0)
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """Computes `Σ conj(x) · y` along `dim`, after the two have been broadcast."""
    require_inexact(x, "x")
    same_dtype(x=x, y=y)
    return (x.conj() * y).sum(dim)


@op("linalg.cross", out=Out.EXACT | Out.DISJOINT, in_float32=True, rows=0)
def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """Computes the cross product of the 3-vectors along `dim`. The other dims broadcast."""
    same_dtype(input=input, other=other)
    if input.ndim != other.ndim or (input.size(dim), other.size(dim)) != (3, 3):
        raise RuntimeError(
            f"needs two tensors with as many dims, and size 3 in dim {dim}, "
            f"not shapes {tuple(input.shape)} and {tuple(other.shape)}"
        )
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    (a, b, c), (x, y, z) = input.unbind(dim), other.unbind(dim)
    return stack([b * z - c * y, c * x - a * z, a * y - b * x], dim).contiguous()


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Computes `linalg.cross`, by default along the first dim of size 3, which may be the batch."""
    if dim is None and 3 not in input.shape:
        raise RuntimeError(f"input has no dim of size 3: its shape is {tuple(input.shape)}")
    return linalg_cross(input, other, dim=input.shape.index(3) if dim is None else dim)


@op(method=True)
def trace(input: Tensor) -> Tensor:
    """Sums the diagonal of a matrix. Integers are summed as int64."""
    if input.ndim != 2:
        raise RuntimeError(f"input must be a matrix, not of shape {tuple(input.shape)}")
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    return input.diagonal().sum()


@op("linalg.")
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Views a diagonal, by default that of the last two dims."""
    return A.diagonal(offset, dim1, dim2)


@op("linalg.", out=Out.EXACT)
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """Multiplies a chain of matrices in the cheapest order. The first and last may be vectors."""
    if len(tensors) < 2:
        raise RuntimeError(f"needs at least 2 tensors, not {len(tensors)}")
    first, *middle, last = tensors
    row = first.unsqueeze(0) if first.ndim == 1 else first
    column = last.unsqueeze(1) if last.ndim == 1 else last
    return chain_matmul(row, *middle, column).reshape((*first.shape[:-1], *last.shape[1:]))


@op(out=Out.EXACT)
def chain_matmul(*matrices: Tensor) -> Tensor:
    """Multiplies one or more matrices, in the order that takes the fewest operations."""
    shapes = [tuple(matrix.shape) for matrix in matrices]
    if {len(shape) for shape in shapes} != {2}:
        raise RuntimeError(f"needs a chain of 2D tensors, not shapes {shapes}")
    sizes = [shapes[0][0], *(columns for _, columns in shapes)]

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """Returns the cost of the product of `matrices[start:stop]`, and where to split it."""
        options = [
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + last_cost(start, cut, stop), cut)
            for cut in range(start + 1, stop)
        ]
        return min(options, default=(0, start))

    def last_cost(start: int, cut: int, stop: int) -> int:
        return sizes[start] * sizes[cut] * sizes[stop]

    def product(start: int, stop: int) -> Tensor:
        if stop == start + 1:
            return matrices[start]
        _, cut = cheapest(start, stop)
        return mm(product(start, cut), product(cut, stop))

    return product(0, len(matrices)) if len(matrices) > 1 else matrices[0].clone()


@op(aliases=["nn.functional.bilinear"], in_float32=True)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `input1 · weight[k] · input2 + bias[k]`, for the vectors in the inputs' last dim."""
    same_dtype(input1=input1, input2=input2, weight=weight)
    features = (*input1.shape[-1:], *input2.shape[-1:])
    if input1.shape[:-1] != input2.shape[:-1] or weight.ndim != 3 or weight.shape[1:] != features:
        raise RuntimeError(
            f"inputs of shapes {tuple(input1.shape)} and {tuple(input2.shape)} do not fit "
            f"each other and a weight of shape {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"bias must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")
    first, second = rows(input1), rows(input2)

    def of_run(run: slice) -> Tensor:
        pairs = narrow_to_piece(first, 0, run).unsqueeze(2) * narrow_to_piece(
            second, 0, run
        ).unsqueeze(1)
        return pairs.flatten(1) @ weight.flatten(1).T

    room = first.numel() + second.numel() + weight.numel() + len(first) * len(weight)
    runs = pieces(first, len(first), terms=first.numel() * second.shape[1], room=room)
    result = cat_pieces([of_run(run) for run in runs], 0).view(*input1.shape[:-1], len(weight))
    return result if bias is None else result + bias
