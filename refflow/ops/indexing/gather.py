"""Ops that read the elements at given indices."""

from __future__ import annotations

from refflow.core.dispatch.op import Out, op
from refflow.core.tensor import Tensor
from refflow.ops.indexing import primitives
from refflow.ops.indexing.primitives import (
    as_row,
    gather_along,
    gather_operands,
    index_read,
    indexed_shape,
    require_int64,
)
from refflow.ops.rules.dims import at_least_1d, broadcast_shapes, replace_dim, wrap_dim
from refflow.ops.rules.operands import INTEGERS, require
from refflow.ops.rules.result_meta import contiguous_like


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """Reads one element along `dim` for each element of `index`.

    For `dim=1`, `result[i, j] = input[i, index[i, j]]`. The result has the shape of `index`.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.gather(1, refflow.tensor([[1], [0]]))
    tensor([[2],
            [3]])
    """
    if sparse_grad:
        raise NotImplementedError("sparse_grad is not implemented")
    x, dim, places = gather_operands(input, dim, index)
    return gather_along(contiguous_like(x, index.shape), x, places, dim=dim)


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Copies the slices along `dim` that `index` lists. No index may be negative.

    >>> refflow.tensor([10, 20, 30]).index_select(0, refflow.tensor([2, 2, 0]))
    tensor([30, 30, 10])
    """
    dim, x, indices = wrap_dim(dim, input), at_least_1d(input), [as_row(index)]
    chosen = index_read(
        contiguous_like(x, indexed_shape(x._desc.shape, indices, dim)),
        x,
        indices,
        first=dim,
        wraps=False,
    )
    return chosen if input.ndim else chosen.view(())


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def take(input: Tensor, index: Tensor) -> Tensor:
    """Reads elements of the flattened input. The result has the shape of `index`."""
    return input.flatten()[require_int64(index).flatten()].view(index.shape)


@op(method=True, out=Out.EXACT | Out.DISJOINT)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Gathers along `dim`, and broadcasts the other dims.

    Indices may be negative. Without `dim`, the input is flattened.
    """
    if dim is None:
        return input.flatten().gather(0, require_int64(indices).flatten())
    if input.ndim != indices.ndim:
        raise RuntimeError(f"input has {input.ndim} dims, but indices has {indices.ndim}")
    dim = wrap_dim(dim, input)
    if not input.ndim:
        return input.gather(0, require_int64(indices))
    others = broadcast_shapes(replace_dim(input.shape, dim, 1), replace_dim(indices.shape, dim, 1))
    x, places = (
        each.expand(replace_dim(others, dim, each.shape[dim])) for each in (input, indices)
    )
    return x.gather(dim, require_int64(places).where(places >= 0, places + x.shape[dim]))


@op()
def gather_nd(input: Tensor, index: Tensor) -> Tensor:
    """Reads one slice for each row of `index`, which is a position in the first dims of `input`.

    This op comes from OneFlow.
    """
    if not index.ndim or not 0 < index.shape[-1] <= input.ndim:
        raise RuntimeError(
            f"the last size of index {tuple(index.shape)} must be from 1 to the {input.ndim} dims "
            "of input"
        )
    require(index.dtype, INTEGERS, "index")
    places = list(index.long().unbind(-1))
    result = contiguous_like(input, primitives.indexed_shape(input.shape, places, 0))
    return primitives.index_read(result, input, places, first=0, wraps=False)
