"""Views that rearrange a whole tensor. They share its memory, and only the layout is new."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from refflow.core import dtypes
from refflow.core.arguments import Ints
from refflow.core.history import gradient_through_memory
from refflow.core.layout import Layout, Shape
from refflow.core.op import op
from refflow.core.primitive import view as view_primitive
from refflow.core.tensor import Tensor
from refflow.ops.rules.dims import as_tuple, broadcasts_to, spread, wrap_dim, wrap_dims
from refflow.ops.rules.layouts import broadcast_strides
from refflow.ops.rules.strides import permuted, resolve_shape, strides_for, with_new_dim


@op(method=True)
def detach(input: Tensor) -> Tensor:
    """The same memory and version counter, without the history."""
    return _detach(input)


@view_primitive()
def _detach(x: Layout) -> Layout:
    return x


@view_primitive(piecewise_linear=True, x=lambda grad: grad)
def piecewise_linear(x: Layout) -> Layout:
    """Marks the input of a piecewise linear formula, so that its second derivative is zeros."""
    return x


@op(mutates=True)
def detach_(input: Tensor) -> Tensor:
    """Makes `input` itself forget its history. A view cannot."""
    return input.detach_()


@op("Tensor.")
def view(self: Tensor, *size: Ints | dtypes.dtype, dtype: dtypes.dtype | None = None) -> Tensor:
    """The same elements in row-major order under another shape, in which one size may be -1.

    It fails where the strides allow no such view; `reshape` copies then. Given a dtype instead,
    it reads the same bytes as that dtype.
    """
    given: Any = size
    if dtype or (len(size) == 1 and isinstance(size[0], dtypes.dtype)):
        return _reinterpret(self, dtype or given[0])
    shape = resolve_shape(spread(given), self._layout)
    strides = strides_for(self._layout, shape)
    if strides is None:
        raise RuntimeError(
            f"shape {tuple(self.shape)} with strides {self.stride()} cannot be viewed as {shape}; "
            "use reshape"
        )
    return _reshape(self, shape=shape, strides=strides)


@view_primitive(x=lambda grad, x_layout: grad.reshape(x_layout.shape))
def _reshape(x: Layout, *, shape: Shape, strides: Shape) -> Layout:
    return x.restrided(shape, strides)


def _reinterpret(x: Tensor, dtype: dtypes.dtype) -> Tensor:
    if x.is_conj() or x.is_neg():
        raise RuntimeError("cannot view the bytes of a tensor whose conj or neg bit is set")
    if dtype.itemsize != x.itemsize:
        in_bytes = [n * x.itemsize for n in (x.storage_offset(), *x.shape[-1:], *x.stride()[:-1])]
        if not x.ndim or x.stride(-1) != 1 or any(n % dtype.itemsize for n in in_bytes):
            raise RuntimeError(
                f"{x.dtype.name} of shape {tuple(x.shape)} with strides {x.stride()} and offset "
                f"{x.storage_offset()} does not divide into elements of {dtype.name}"
            )
    return _bytes_as(x, dtype=dtype)


@view_primitive()
def _bytes_as(x: Layout, *, dtype: dtypes.dtype) -> Layout:
    if dtype.itemsize == x.dtype.itemsize:
        return x.but(dtype=dtype)
    last, *outer = (n * x.dtype.itemsize // dtype.itemsize for n in (x.shape[-1], *x.strides[:-1]))
    return x.but(dtype=dtype, shape=(*x.shape[:-1], last), strides=(*outer, 1))


@op(method=True)
def reshape(input: Tensor, *shape: Ints) -> Tensor:
    """`view` where the strides allow it, and otherwise a contiguous copy."""
    return _reshaped(input, resolve_shape(spread(shape), input._layout))


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    if (strides := strides_for(x._layout, shape)) is None:
        return x.contiguous().view(shape)
    return _reshape(x, shape=shape, strides=strides)


@op("Tensor.")
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    return self.view(other.shape)


@op("Tensor.")
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return self.reshape(other.shape)


@op(method=True)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the dims from `start_dim` to `end_dim`, by `reshape`. A 0-d tensor becomes 1-d."""
    start, end = wrap_dim(start_dim, input), wrap_dim(end_dim, input)
    if start > end:
        raise RuntimeError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    if start == end and input.ndim:
        return input
    shape = input._layout.shape
    return _reshaped(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@op(method=True, reshapes=True)
def squeeze(input: Tensor, *dim: Ints) -> Tensor:
    """Removes those of the given dims, by default of all, whose size is 1."""
    x = input._layout
    dims = wrap_dims(spread(dim), input) if dim else range(x.ndim)
    kept = permuted(x, [d for d in range(x.ndim) if x.shape[d] != 1 or d not in dims])
    return _reshape(input, shape=kept.shape, strides=kept.strides)


@op(method=True, reshapes=True)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts a dim of size 1, which is at `dim` in the result."""
    made = with_new_dim(input._layout, wrap_dim(dim, input, extra=1))
    return _reshape(input, shape=made.shape, strides=made.strides)


@op(method=True)
def permute(input: Tensor, *dims: Ints) -> Tensor:
    """Dim `i` of the result is dim `dims[i]` of the input."""
    order = spread(dims)
    if len(order) != input.ndim:
        raise RuntimeError(f"dims {order} do not match shape {tuple(input.shape)}")
    return _permute(input, dims=wrap_dims(order, input))


@view_primitive(x=lambda grad, dims: grad.permute([dims.index(d) for d in range(len(dims))]))
def _permute(x: Layout, *, dims: Shape) -> Layout:
    return permuted(x, dims)


@op(method=True, reshapes=True)
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two dims."""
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
    """This tensor with its dims reversed."""
    return _reversed_dims(self)


def _reversed_dims(x: Tensor) -> Tensor:
    return _permute(x, dims=(1, 0) if x.ndim == 2 else tuple(range(x.ndim - 1, -1, -1)))


@op("Tensor.", attribute=True)
def mT(self: Tensor) -> Tensor:
    """The transpose of each matrix in a batch."""
    if self.ndim == 1:
        raise RuntimeError(f"needs a matrix or a batch of them, not shape {tuple(self.shape)}")
    rank = self.ndim
    return _permute(self, dims=(*range(rank - 2), rank - 1, rank - 2)) if rank else self


@op("Tensor.", attribute=True)
def mH(self: Tensor) -> Tensor:
    """The conjugate transpose of each matrix in a batch."""
    return self.mT.conj() if self.dtype.is_complex else self.mT


@op(method=True, aliases=["moveaxis"])
def movedim(input: Tensor, source: Ints, destination: Ints) -> Tensor:
    """Moves some dims to new places. The others keep their order."""
    if len(as_tuple(source)) != len(as_tuple(destination)):
        raise RuntimeError(f"source {source} and destination {destination} differ in length")
    moved = dict(zip(wrap_dims(destination, input), wrap_dims(source, input), strict=True))
    others = (d for d in range(input.ndim) if d not in moved.values())
    return input.permute([moved[d] if d in moved else next(others) for d in range(input.ndim)])


@op("Tensor.")
def expand(self: Tensor, *size: Ints) -> Tensor:
    """Broadcasts without a copy, by strides of 0. A size of -1 stays as it is."""
    wanted = spread(size)
    shape, own = wanted, self._layout.shape
    if -1 in wanted and len(wanted) >= len(own):
        padded = (-1,) * (len(wanted) - len(own)) + own
        shape = tuple([padded[dim] if n == -1 else n for dim, n in enumerate(wanted)])
    if not broadcasts_to(own, shape):
        raise RuntimeError(f"shape {tuple(self.shape)} cannot be expanded to size {wanted}")
    return _expand(self, shape=shape)


@view_primitive(x=lambda grad: grad)
def _expand(x: Layout, *, shape: Shape) -> Layout:
    strides = list(broadcast_strides(x, shape))
    for dim in range(len(shape) - x.ndim - 1 if x.ndim else -1, -1, -1):
        if shape[dim] == 1:  # In PyTorch, a new dim of size 1 takes its stride from the next one.
            strides[dim] = shape[dim + 1] * strides[dim + 1]
    return x.restrided(shape, strides)


@op("Tensor.")
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return self.expand(other.shape)


@op(method=True)
def broadcast_to(input: Tensor, *size: Ints) -> Tensor:
    """`expand`, under NumPy's name."""
    return input.expand(*size)


@op(method=True, reshapes=True, aliases=["as_strided_"])
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """Any view at all of the input's storage, checked to lie inside it. Elements may overlap."""
    layout = input._layout.restrided(size, stride)
    start = input.itemsize * input.storage_offset()
    start = start if storage_offset is None else storage_offset * input.itemsize
    if start < 0 or (layout.numel and start + layout.nbytes > input._storage.nbytes):
        raise RuntimeError(
            f"size {tuple(size)} with stride {tuple(stride)} at storage_offset "
            f"{start // input.itemsize} is out of bounds for a storage of "
            f"{input._storage.nbytes // input.itemsize} elements"
        )
    return input._window(layout, start - input._offset)


@op("Tensor.")
def _window(self: Tensor, layout: Any, shift: int) -> Tensor:
    """A view with any layout, `shift` bytes on from this tensor. The caller checks the bounds."""
    return _as_strided(self, layout=layout, shift=shift)


@view_primitive(
    x=lambda grad, x_layout, layout, shift: gradient_through_memory(grad, x_layout, layout, shift)
)
def _as_strided(x: Layout, *, layout: Layout, shift: int) -> tuple[Layout, int]:
    return layout, shift // layout.dtype.itemsize
