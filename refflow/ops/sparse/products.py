"""Matrix products in which a factor is sparse.

The ops of `refflow.sparse` give a sparse factor a gradient only at its entries. As in PyTorch,
`mm` and `matmul` of a sparse and a dense matrix give it the whole dense gradient.
"""

from __future__ import annotations

from typing import Any

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import broadcast_shapes
from refflow.ops.rules.operands import same_dtype
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like
from refflow.ops.shape.joining import cat, stack
from refflow.ops.sparse import entries as parts
from refflow.ops.sparse.nodes import recorded
from refflow.ops.sparse.tensor import COO, CSC, CSR, SparseTensor, implements, require_layout

_TRANSPOSED = {"coo": "coo", "csr": "csc", "csc": "csr"}
_REDUCTIONS = {"mean": "mean", "amax": "amax", "amin": "amin", "max": "amax", "min": "amin"}


def _values_gradient(grad: Tensor, rows: Tensor, columns: Tensor, x: Tensor, form: str) -> Tensor:
    rows = parts.decompress(rows) if form == "csr" else rows
    columns = parts.decompress(columns) if form == "csc" else columns
    return _dots(grad, rows, x.conj(), columns)


def _dense_gradient(
    grad: Tensor, rows: Tensor, columns: Tensor, values: Tensor, x_meta: Any, form: str
) -> Tensor:
    result, form = contiguous_like(grad, x_meta.shape), _TRANSPOSED[form]
    return _spmm(result, columns, rows, values.conj(), grad, height=x_meta.shape[0], form=form)


@primitive(Rounding.SUM, linear_in=["values", "x"], values=_values_gradient, x=_dense_gradient)
def _spmm(rows: Array, columns: Array, values: Array, x: Array, *, height: int, form: str) -> Any:
    """Multiplies a sparse matrix by `x`. In "csr" and "csc", one index holds where lines start."""
    shape = height, len(x)
    if form == "coo":
        return scipy.sparse.coo_array((values, (rows, columns)), shape) @ x
    if form == "csr":
        matrix = scipy.sparse.csr_array((values, columns, rows), shape)
    else:
        matrix = scipy.sparse.csc_array((values, rows, columns), shape)
    matrix.check_format()
    return matrix @ x


def _dots(a: Tensor, rows: Tensor, b: Tensor, columns: Tensor) -> Tensor:
    """Returns the dot products of pairs of rows, which are some elements of `a @ b.T`."""
    return (a.index_select(0, rows) * b.index_select(0, columns)).sum(1, dtype=a.dtype)


def _check_factors(a: Tensor, b: Tensor, ranks: tuple[int, int] | None = None) -> None:
    shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
    if ranks and (a.ndim, b.ndim) != ranks:
        raise RuntimeError(f"the factors must have {ranks[0]} and {ranks[1]} dims, not {shapes}")
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise RuntimeError(f"shapes {shapes} cannot be multiplied")
    same_dtype(input=a, other=b)
    if any([x._is_sparse_layout and x.dense_dim() for x in (a, b)]):
        raise NotImplementedError("a sparse factor cannot have dense dims")


def _times_dense(a: SparseTensor, x: Tensor) -> Tensor:
    """Multiplies matrices, or batches of the same shape. The gradient of `a` is sparse."""
    a = parts.coalesced(a) if a.requires_grad and a.layout is COO else a
    if a.ndim > 2:  # A batch is one block-diagonal matrix.
        indices, values = parts.additive_entries(a)
        rows = parts.ravel(indices[:-1], a.shape)
        columns = parts.ravel(indices[:-2], a.shape) * a.shape[-1] + indices[-1]
        shape = a.shape[:-1].numel(), x.shape[:-1].numel()
        blocks = parts.from_entries(stack([rows, columns]), values, shape)
        return _times_dense(blocks, x.flatten(0, -2)).view(*a.shape[:-1], x.shape[-1])
    index = a._pattern.indices
    rows, columns = index[0] if a.layout is COO else index[:: -1 if a.layout is CSC else 1]
    result, form = contiguous_like(x, (len(a), x.shape[1])), a.layout.name[-3:]
    return _spmm(result, rows, columns, parts.values_of(a), x, height=len(a), form=form)


def _times_sparse(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """Pairs each entry of `a` with every entry in the matching row of `b`, and coalesces."""
    (rows, inner), left = parts.entries(a)
    (other_rows, columns), right = parts.entries(b)
    first, second = parts.matches(other_rows, inner)
    indices, shape = stack([rows[first], columns[second]]), (len(a), b.shape[1])
    product = parts.from_entries(indices, left[first] * right[second], shape)
    return parts.in_layout_of(parts.coalesced(product), a)


def _masked_product(a: Tensor, b: Tensor) -> Tensor:
    if not isinstance(b, SparseTensor):
        return _times_dense(a, b) if isinstance(a, SparseTensor) else a @ b
    if not isinstance(a, SparseTensor):
        return _masked_product(b.transpose(-1, -2), a.mT).mT.clone(memory_format=CONTIGUOUS)
    if a.ndim > 2:
        raise NotImplementedError("two batches of sparse matrices cannot be multiplied")
    return _times_sparse(a, b)


def _product(a: Tensor, b: Tensor) -> Tensor:
    sparse = [x for x in (a, b) if x._is_sparse_layout]
    if len(sparse) != 1 or not sparse[0].requires_grad:
        return _masked_product(a, b)
    return recorded(
        _masked_product(a._alias(), b._alias()),
        "mm",
        (a, lambda grad, a, b: grad.to_dense() @ b.transpose(-1, -2).conj()),
        (b, lambda grad, a, b: a.transpose(-1, -2).conj() @ grad.to_dense()),
        saves=(a, b),
    )


@implements("matmul")
def _matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = input, other
    _check_factors(a, b)
    if any([x._is_sparse_layout and x.ndim < 2 for x in (a, b)]):
        raise NotImplementedError("a sparse factor must be a matrix, or a batch of matrices")
    if a.ndim == 1 or b.ndim == 1:
        return _matmul(a[None], b).squeeze(-2) if a.ndim == 1 else _matmul(a, b[:, None])[..., 0]
    if a.ndim > 2 and b.ndim == 2 and not a._is_sparse_layout:
        return _product(a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])
    if b.ndim > 2 and a.ndim == 2 and not b._is_sparse_layout:
        stacked = _product(a, b.movedim(-2, 0).flatten(1))
        return stacked.view(len(a), *b.shape[:-2], b.shape[-1]).movedim(0, -2).contiguous()
    if a.ndim > 2 or b.ndim > 2:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.broadcast_to((*batch, *x.shape[-2:])) for x in (a, b))
    return _product(a, b)


@implements("mm")
def _mm(input: Tensor, mat2: Tensor) -> Tensor:
    _check_factors(input, mat2, (2, 2))
    return _product(input, mat2)


@implements("mv")
def _mv(input: Tensor, vec: Tensor) -> Tensor:
    _check_factors(input, vec, (2, 1))
    return _matmul(input, vec)


@implements("bmm")
def _bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _check_factors(input, mat2, (3, 3))
    if len(input) != len(mat2):
        raise RuntimeError(f"the batches have different sizes, {len(input)} and {len(mat2)}")
    return _product(input, mat2)


def _scaled_sum(input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    """Computes `beta * input + alpha * product`. With a `beta` of 0, NaN in `input` is ignored."""
    same_dtype(input=input, product=product)
    if not input._is_sparse_layout:
        input, product = input.expand(product.shape), product.to_dense()
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add(input, alpha=beta)


@implements("addmm")
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _scaled_sum(input, _mm(mat1, mat2), beta, alpha)


@implements("addmv")
def _addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _scaled_sum(input, _mv(mat, vec), beta, alpha)


@implements("nn.functional.linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _matmul(input, weight.t())
    return product if bias is None else product + bias


@op("sparse.")
def mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
    """Multiplies two matrices, of which one or both are sparse. Only two give a sparse result.

    `reduce` may be "mean", "amax" or "amin" to combine the terms of each row in another way than
    by their sum. A row without entries gives zeros.

    >>> refflow.sparse.mm(refflow.eye(2).to_sparse(), refflow.tensor([[3.0], [4.0]]))
    tensor([[3.],
            [4.]])
    """
    _check_factors(sparse, dense, (2, 2))
    if reduce == "sum":
        return _masked_product(sparse, dense)
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce must be 'sum', 'mean', 'amax' or 'amin', not {reduce!r}")
    (rows, columns), values = parts.entries(require_layout(sparse))
    if reduce == "mean":
        counts = rows.bincount(minlength=len(sparse)).clamp(min=1)
        return _masked_product(sparse, dense) / counts[:, None]
    terms = values[:, None] * dense.index_select(0, columns)
    shape, places = (len(sparse), dense.shape[1]), rows[:, None].expand(terms.shape)
    plain = terms.detach()
    best = plain.new_zeros(shape).scatter_reduce(
        0, places, plain, _REDUCTIONS[reduce], include_self=False
    )
    # The first of equal terms gets the whole gradient. An empty row reads the appended zeros.
    wins = (plain == best[rows]) | plain.isnan()
    winners = parts.positions(len(terms), rows)[:, None].where(wins, len(terms))
    first = rows.new_full(shape, len(terms)).scatter_reduce(0, places, winners, "amin")
    return cat([terms, terms.new_zeros(1, shape[1])]).gather(0, first)


@op("sparse.")
def addmm(
    mat: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Computes `beta * mat + alpha * sparse.mm(mat1, mat2)`."""
    return _scaled_sum(mat, mm(mat1, mat2), beta, alpha)


@op("sparse.", out=True)
def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Computes `beta * input + alpha * (mat1 @ mat2)` only at the entries of the CSR `input`."""
    x = require_layout(input, CSR)
    _check_factors(mat1, mat2, (max(mat1.ndim, 2),) * 2)
    shape = (*mat1.shape[:-1], mat2.shape[-1])
    if mat1.shape[:-2] != mat2.shape[:-2] or x.shape not in (shape, shape[-2:]):
        raise RuntimeError(f"input has shape {tuple(x.shape)}, but the product has shape {shape}")
    x = require_layout(x.broadcast_to(shape))
    indices, values = parts.coordinates(x._pattern), parts.values_of(x)
    rows = parts.ravel(indices[:-1], shape)
    columns = parts.ravel(indices[:-2], shape) * shape[-1] + indices[-1]
    dots = _dots(mat1.flatten(0, -2), rows, mat2.mT.flatten(0, -2), columns).view(values.shape)
    return parts.with_values(x._pattern, _scaled_sum(values, dots, beta, alpha), shape)


@op(aliases=["dsmm"])
def spmm(input: Tensor, mat2: Tensor) -> Tensor:
    """An old name of `mm`, for a sparse `input`."""
    return input.mm(mat2)


@op(aliases=["hsmm"])
def hspmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """Multiplies a COO matrix by a dense one. The result stores the rows that `mat1` has."""
    _check_factors(mat1, mat2, (2, 2))
    (rows, columns), values = parts.entries(require_layout(mat1, COO))
    kept, places = rows.unique_consecutive(return_inverse=True)
    packed = parts.from_entries(stack([places, columns]), values, (len(kept), len(mat2)), True)
    return parts.from_entries(kept[None], mm(packed, mat2), (len(mat1), mat2.shape[1]), True)


@op(method=True)
def smm(input: Tensor, mat: Tensor) -> Tensor:
    """Multiplies a COO matrix by a dense one, and returns a COO matrix."""
    return parts.with_sparse_dim(require_layout(hspmm(input, mat)), 2)


@op(method=True)
def sspaddmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Computes the COO matrix `beta * input + alpha * smm(mat1, mat2)`."""
    return _scaled_sum(require_layout(input, COO), smm(mat1, mat2), beta, alpha)
