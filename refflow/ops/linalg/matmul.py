"""Matrix products. The operands are not promoted, so they must have the same dtype."""

from __future__ import annotations

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.rules.batching import batching_rule, with_rank
from refflow.ops.rules.dims import broadcast_shapes
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, require, same_dtype
from refflow.ops.rules.result_meta import contiguous_like, destination
from refflow.ops.shape.views import insert_dim, view_dense


@op(method=True, out=Out.EXACT, operator="matmul", aliases=["linalg.matmul"])
def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies the matrices in the last two dims, and broadcasts the dims before them.

    A vector counts as a row on the left and as a column on the right, and that dim is dropped from
    the result.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x @ refflow.tensor([1, 10])
    tensor([21, 43])
    >>> (refflow.ones(5, 2, 3) @ refflow.ones(3, 4)).shape
    refflow.Size([5, 2, 4])
    """
    return _product(input, other, out)


def _product(input: Tensor, other: Tensor, out: Tensor | None) -> Tensor:
    same_dtype(input=input, other=other)
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    left, right = input._desc.shape, other._desc.shape
    if not left or not right or left[-1] != right[-1 if len(right) == 1 else -2]:
        raise mismatch(input, other)
    if len(left) > 1 and len(right) > 1:
        return _of_matrices(input, other, out)
    has_batch = len(left) > 2 or len(right) > 2
    product: Tensor = (_vector_product.body if has_batch else _vector_product)(input, other)
    return product


def _vector_product_meta(a: Tensor, b: Tensor) -> TensorMeta:
    return contiguous_like(a, a._desc.shape[:-1] + b._desc.shape[1:])


def _gradient_of_first(grad: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 2:
        return b.conj() @ grad
    return (grad.unsqueeze(1) if grad.ndim else grad) * b.conj()


def _gradient_of_second(grad: Tensor, a: Tensor) -> Tensor:
    if a.ndim == 2:
        return grad @ a.conj()
    return (a.unsqueeze(1) if grad.ndim else a).conj() * grad


@decomposition(_vector_product_meta, a=_gradient_of_first, b=_gradient_of_second)
def _vector_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies with a vector as a matrix. A kernel, which takes no batch, needs no such views."""
    left, right = a._desc.shape, b._desc.shape
    a = a if len(left) > 1 else insert_dim(a, 0)
    b = b if len(right) > 1 else insert_dim(b, 1)
    columns = right[:-2] + right[-1:] if len(right) > 1 else ()
    return view_dense(_of_matrices(a, b, None), left[:-1] + columns)


def _of_matrices(input: Tensor, other: Tensor, out: Tensor | None) -> Tensor:
    left, right = input._desc.shape, other._desc.shape
    batch = left[:-2] if len(right) == 2 else broadcast_shapes(left[:-2], right[:-2])
    return _matmul(
        destination(contiguous_like(input, (*batch, left[-2], right[-1])), out), input, other
    )


def mismatch(a: Tensor, b: Tensor) -> RuntimeError:
    left, right = ("x".join(map(str, x.shape)) or "()" for x in (a, b))
    return RuntimeError(f"shapes {left} and {right} cannot be multiplied")


def rows(x: Tensor) -> Tensor:
    """Flattens the batch dims, so that all rows are in one matrix."""
    return x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _batch_sum(left: Tensor, right: Tensor, batch: Shape, shape: Shape) -> Tensor:
    """Computes `(left @ right).sum_to_size(shape)` without a product for each matrix in `batch`."""
    if batch == shape[:-2]:
        return left @ right
    kept = (1,) * (len(batch) + 2 - len(shape)) + tuple(shape[:-2])
    summed = [dim for dim, size in enumerate(batch) if size != kept[dim]]
    if not summed:
        return left @ right
    # The summed dims are merged into the one that the product sums over anyway.
    left, right = (x[(None,) * (len(batch) + 2 - x.ndim)] for x in (left, right))
    first = -1 - len(summed)
    side_by_side = left.movedim(summed, tuple(range(first, -1))).flatten(first)
    stacked = right.movedim(summed, tuple(range(first - 1, -2))).flatten(first - 1, -2)
    return (side_by_side @ stacked).reshape(shape)


def _right_gradient(grad: Tensor, a: Tensor, b_meta: TensorMeta) -> Tensor:
    if b_meta.ndim == 2:  # The usual case needs fewer steps.
        return rows(a).mH @ rows(grad)
    return _batch_sum(a.mH, grad, grad.shape[:-2], b_meta.shape)


@primitive(
    Rounding.SUM,
    linear_in=["a", "b"],
    a=lambda grad, b, a_meta: _batch_sum(grad, b.mH, grad.shape[:-2], a_meta.shape),
    b=_right_gradient,
)
def _matmul(a: Array, b: Array) -> Array:
    return a @ b


@batching_rule(_matmul)
def _batched_matmul(result: TensorMeta, a: Tensor, b: Tensor) -> Tensor:
    a, b = (x[0] if len(x) == 1 != result.shape[0] else with_rank(x, result.ndim) for x in (a, b))
    return _matmul(result, a, b)


def _of_ranks(ranks: Shape, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    if (a.ndim, b.ndim) != ranks or a._desc.shape[:-2] != b._desc.shape[:-2]:
        raise RuntimeError(
            f"needs a {ranks[0]}D and a {ranks[1]}D tensor, in batches of equal size, "
            f"not shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    return _product(a, b, out)


@op(method=True, out=Out.EXACT)
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """Computes the dot product of two vectors. Neither is conjugated.

    >>> refflow.dot(refflow.tensor([1, 2]), refflow.tensor([3, 4]))
    tensor(11)
    """
    return _of_ranks((1, 1), input, tensor)


@op(method=True, out=Out.EXACT)
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """Multiplies a matrix by a vector."""
    if not input.ndim:
        raise IndexError("input must be a matrix, but is 0-d")
    return _of_ranks((2, 1), input, vec)


@op(method=True, out=Out.EXACT)
def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies two matrices.

    >>> refflow.mm(refflow.tensor([[1, 2]]), refflow.tensor([[3], [4]]))
    tensor([[11]])
    """
    return _of_ranks((2, 2), input, mat2, out)


@op(method=True, out=Out.EXACT)
def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies two batches of matrices, which must have the same batch size.

    >>> refflow.bmm(refflow.ones(5, 2, 3), refflow.ones(5, 3, 4)).shape
    refflow.Size([5, 2, 4])
    """
    return _of_ranks((3, 3), input, mat2, out)
