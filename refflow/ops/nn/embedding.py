"""Ops that turn integers into vectors: one-hot encoding and embedding tables."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.indexing.primitives import index_read
from refflow.ops.nn.images import in_format
from refflow.ops.rules.batching import LEADING_DIMS
from refflow.ops.rules.operands import to_dtype, widened
from refflow.ops.rules.result_meta import contiguous_like, dense_like
from refflow.ops.rules.transforms import may_be_differentiated
from refflow.ops.sparse.entries import from_entries


@op("nn.functional.")
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Encodes each class as a vector of zeros with a single 1, in a new last dim.

    By default that dim is just long enough for the largest class.

    >>> F.one_hot(refflow.tensor([2, 0]), num_classes=3)
    tensor([[0, 0, 1],
            [1, 0, 0]])
    """
    if input.dtype is not dtypes.int64:
        raise RuntimeError(f"input must be int64, not {input.dtype.name}")
    if num_classes == -1 and input.numel():
        num_classes = max(int(input.max()), 0) + 1
    if num_classes < 1:
        raise RuntimeError(
            f"num_classes must be positive, or -1 if input is not empty, not {num_classes}"
        )
    return _one_hot(contiguous_like(input, (*input.shape, num_classes)), input, classes=num_classes)


@primitive(Rounding.EXACT)
def _one_hot(x: Array, *, classes: int) -> Array:
    outside = x[(x < 0) | (x >= classes)]
    if outside.size:
        raise RuntimeError(f"class {outside[0]} is out of range for {classes} classes")
    return np.asarray(x[..., None] == np.arange(classes))


LEADING_DIMS.add(_one_hot)


@op("nn.functional.embedding")
def functional_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Looks up the rows of `weight` at the indices in `input`.

    The row `padding_idx` gets no gradient. With `max_norm`, the rows are first scaled down to that
    norm, in `weight` itself. With `scale_grad_by_freq`, a row's gradient is the mean over its uses
    instead of the sum.

    >>> F.embedding(refflow.tensor([1, 1]), refflow.tensor([[0.0, 1.0], [2.0, 3.0]]))
    tensor([[2., 3.],
            [2., 3.]])
    """
    _check(weight, input)
    padding = padding_row(weight, padding_idx, AssertionError)
    if max_norm is not None:
        embedding_renorm_(weight.detach(), input, max_norm, norm_type)
    return embedding(weight, input, padding, scale_grad_by_freq, sparse)


@op()
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Looks up rows as `nn.functional.embedding` does. A negative `padding_idx` means none."""
    _check(weight, indices)
    if sparse:
        listed = indices.flatten()
        rows = weight.detach().index_select(0, listed)
        options = {"padding": padding_idx, "scaled": scale_grad_by_freq}
        rows = _with_sparse_gradient(dense_like(rows), rows, weight, listed, **options)
        return rows.view(*indices.shape, weight.shape[1])
    result = contiguous_like(weight, (*indices._desc.shape, weight.shape[1]))
    rows = index_read(result, weight, [to_dtype(indices, dtypes.int64)], first=0, wraps=False)
    if scale_grad_by_freq:
        listed = indices.flatten()
        uses = listed.new_zeros(weight.shape[0]).index_add(0, listed, listed.new_ones(listed.shape))
        rows = _scale_grad_by_freq(result, rows, uses[indices].unsqueeze(-1))
    if padding_idx >= 0 and may_be_differentiated(rows):
        rows = in_format(rows.where((indices != padding_idx).unsqueeze(-1), rows.detach()))
    return rows


@primitive(Rounding.SELECTION, rows=lambda grad, uses: grad / uses)
def _scale_grad_by_freq(rows: Array, uses: Array) -> Array:
    return rows


def _sparse_gradient(
    grad: Tensor, listed: Tensor, weight_meta: TensorMeta, padding: int, scaled: bool
) -> Tensor:
    if scaled:
        raise RuntimeError("a sparse gradient cannot be scaled by frequency")
    kept = listed != padding
    rows = from_entries(listed[kept].long()[None], grad[kept], weight_meta.shape)
    rows._reads_as_dense = True
    return rows


@primitive(Rounding.EXACT, weight=_sparse_gradient)
def _with_sparse_gradient(
    rows: Array, weight: Array, listed: Array, *, padding: int, scaled: bool
) -> Array:
    return rows


def _check(weight: Tensor, indices: Tensor) -> None:
    if weight.ndim != 2:
        raise RuntimeError(f"weight must be a matrix, not of shape {tuple(weight.shape)}")
    if indices.dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"indices must be int64 or int32, not {indices.dtype.name}")


def padding_row(weight: Tensor, padding_idx: int | None, error: type[Exception]) -> int:
    """Returns `padding_idx` as a non-negative row, or -1 if there is none."""
    if padding_idx is None:
        return -1
    rows = weight.shape[0]
    if not -rows <= padding_idx < rows:
        raise error(f"padding_idx {padding_idx} is out of range for {rows} rows")
    return padding_idx % rows


@op()
def embedding_renorm_(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Scales the indexed rows with a norm above `max_norm` by `max_norm / (norm + 1e-7)`."""
    _check(input, indices)
    listed = indices.flatten()
    rows = widened(input[listed])
    norms = rows.norm(norm_type, dim=1, keepdim=True)
    shrunk = (rows * (max_norm / (norms + 1e-7))).where(norms > max_norm, rows)
    return input.index_put([listed], shrunk.to(input.dtype))
