"""Views that reorder the dims of a tensor."""

from __future__ import annotations

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import view as view_primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.ops.rules.dims import as_tuple, parse_varargs, wrap_dim, wrap_dims
from refflow.ops.rules.strides import permuted


@op(method=True)
def permute(input: Tensor, *dims: Ints) -> Tensor:
    """Reorders the dims as a view: dim `i` of the result is dim `dims[i]` of the input.

    >>> refflow.zeros(2, 3, 4).permute(2, 0, 1).shape
    refflow.Size([4, 2, 3])
    """
    order = parse_varargs(dims)
    if len(order) != input.ndim:
        raise RuntimeError(f"dims {order} do not match shape {tuple(input.shape)}")
    return _permute(input, dims=wrap_dims(order, input))


@view_primitive(x=lambda grad, dims: grad.permute([dims.index(d) for d in range(len(dims))]))
def _permute(x: TensorMeta, *, dims: Shape) -> TensorMeta:
    return permuted(x, dims)


@op(method=True, reshapes=True)
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two dims, as a view.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.transpose(0, 1)
    tensor([[1, 3],
            [2, 4]])
    """
    a, b = wrap_dim(dim0, input), wrap_dim(dim1, input)
    dims = list(range(input.ndim))
    if dims:
        dims[a], dims[b] = b, a
    return _permute(input, dims=tuple(dims))


@op(method=True, reshapes=True)
def t(input: Tensor) -> Tensor:
    """Transposes a matrix, and leaves a vector or a 0-d tensor as it is."""
    if input.ndim > 2:
        raise RuntimeError(
            f"input must have at most 2 dims, not the {input.ndim} of {tuple(input.shape)}"
        )
    return _reversed_dims(input)


@op("Tensor.", attribute=True)
def T(self: Tensor) -> Tensor:
    """Views this tensor with its dims in reverse order."""
    return _reversed_dims(self)


def _reversed_dims(x: Tensor) -> Tensor:
    return _permute(x, dims=(1, 0) if x.ndim == 2 else tuple(range(x.ndim - 1, -1, -1)))


@op("Tensor.", attribute=True)
def mT(self: Tensor) -> Tensor:
    """Views the transpose of each matrix in a batch."""
    if self.ndim == 1:
        raise RuntimeError(f"needs a matrix or a batch of them, not shape {tuple(self.shape)}")
    rank = self.ndim
    return _permute(self, dims=(*range(rank - 2), rank - 1, rank - 2)) if rank else self


@op("Tensor.", attribute=True)
def mH(self: Tensor) -> Tensor:
    """Views the conjugate transpose of each matrix in a batch."""
    return self.mT.conj() if self.dtype.is_complex else self.mT


@op(method=True, aliases=["moveaxis"])
def movedim(input: Tensor, source: Ints, destination: Ints) -> Tensor:
    """Moves the dims `source` to the positions `destination`. The others keep their order.

    >>> refflow.zeros(2, 3, 4).movedim(0, -1).shape
    refflow.Size([3, 4, 2])
    """
    if len(as_tuple(source)) != len(as_tuple(destination)):
        raise RuntimeError(f"source {source} and destination {destination} differ in length")
    moved = dict(zip(wrap_dims(destination, input), wrap_dims(source, input), strict=True))
    order = [dim for dim in range(input.ndim) if dim not in moved.values()]
    for place in sorted(moved):
        order.insert(place, moved[place])
    return _permute(input, dims=tuple(order))


@op(method=True, reshapes=True)
def swapdims(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two dims, as `transpose` does."""
    return input.transpose(dim0, dim1)


@op(method=True, reshapes=True)
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """Swaps two dims. This is NumPy's name for `transpose`."""
    return input.transpose(axis0, axis1)


@op(method=True)
def adjoint(input: Tensor) -> Tensor:
    """Returns the conjugate transpose of each matrix, as a view."""
    return input.mH


@op("Tensor.", attribute=True)
def H(self: Tensor) -> Tensor:
    """Views the conjugate transpose of a single matrix."""
    if self.ndim not in (0, 2):
        raise RuntimeError(f"needs a matrix, not shape {tuple(self.shape)}; mH takes batches")
    return self.mH
