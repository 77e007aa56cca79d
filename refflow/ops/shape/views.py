"""Views that reshape a whole tensor. They share its memory, and only the metadata is new."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from refflow.core.autograd.view_history import gradient_through_memory
from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import view as view_primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense_strides
from refflow.ops.rules.dims import parse_varargs, replace_dim, wrap_dim, wrap_dims
from refflow.ops.rules.strides import resolve_shape, strides_for


@op(method=True)
def detach(input: Tensor) -> Tensor:
    """Returns a tensor without autograd history that shares the memory and version counter.

    >>> refflow.ones(2, requires_grad=True).detach().requires_grad
    False
    """
    return _detach(input)


@view_primitive()
def _detach(x: TensorMeta) -> TensorMeta:
    return x


@view_primitive(piecewise_linear=True, x=lambda grad: grad)
def piecewise_linear(x: TensorMeta) -> TensorMeta:
    """Marks the input of a piecewise linear formula, so that its second derivative is zero."""
    return x


@op(mutates=True)
def detach_(input: Tensor) -> Tensor:
    """Removes the autograd history of `input` in place. A view raises an error."""
    return input.detach_()


@op("Tensor.")
def view(self: Tensor, *size: Ints | dtypes.dtype, dtype: dtypes.dtype | None = None) -> Tensor:
    """Views the same elements, in row-major order, with another shape. One size may be -1.

    If the strides do not allow such a view, it raises an error where `reshape` would copy. Given a
    dtype instead of a shape, it reinterprets the bytes as that dtype.

    >>> refflow.arange(6).view(2, -1)
    tensor([[0, 1, 2],
            [3, 4, 5]])
    """
    given: Any = size
    if dtype or (len(size) == 1 and isinstance(size[0], dtypes.dtype)):
        return _reinterpret(self, dtype or given[0])
    shape = resolve_shape(parse_varargs(given), self._desc)
    strides = strides_for(self._desc, shape)
    if strides is None:
        raise RuntimeError(
            f"shape {tuple(self.shape)} with strides {self.stride()} cannot be viewed as {shape}; "
            "use reshape"
        )
    return _reshape(self, shape=shape, strides=strides)


@view_primitive(x=lambda grad, x_meta: grad.reshape(x_meta.shape))
def _reshape(x: TensorMeta, *, shape: Shape, strides: Shape) -> TensorMeta:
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


@view_primitive(is_linear=False)
def _bytes_as(x: TensorMeta, *, dtype: dtypes.dtype) -> TensorMeta:
    if dtype.itemsize == x.dtype.itemsize:
        return x.replace(dtype=dtype)
    last, *outer = (n * x.dtype.itemsize // dtype.itemsize for n in (x.shape[-1], *x.strides[:-1]))
    return x.replace(dtype=dtype, shape=(*x.shape[:-1], last), strides=(*outer, 1))


@op(method=True)
def reshape(input: Tensor, *shape: Ints) -> Tensor:
    """Returns the same elements with another shape, in which one size may be -1.

    The result is a view if the strides allow it, and otherwise a contiguous copy.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.t().reshape(-1)
    tensor([1, 3, 2, 4])
    """
    return _reshaped(input, resolve_shape(parse_varargs(shape), input._desc))


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    if (strides := strides_for(x._desc, shape)) is None:
        return x.contiguous().view(shape)
    return _reshape(x, shape=shape, strides=strides)


@op("Tensor.")
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """Views this tensor with the shape of `other`."""
    return self.view(other.shape)


@op("Tensor.")
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """Reshapes this tensor to the shape of `other`."""
    return self.reshape(other.shape)


@op(method=True)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the dims from `start_dim` to `end_dim` into one. A 0-d tensor becomes 1-d.

    >>> refflow.zeros(2, 3, 4).flatten(1).shape
    refflow.Size([2, 12])
    """
    start, end = wrap_dim(start_dim, input), wrap_dim(end_dim, input)
    if start > end:
        raise RuntimeError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    if start == end and input.ndim:
        return input
    shape = input._desc.shape
    return _reshaped(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@op(method=True, reshapes=True)
def squeeze(input: Tensor, *dim: Ints) -> Tensor:
    """Removes the dims of size 1, or only those among the given dims.

    >>> refflow.zeros(1, 3, 1).squeeze(0).shape
    refflow.Size([3, 1])
    """
    x = input._desc
    dims = wrap_dims(parse_varargs(dim), input) if dim else None
    shape, strides = [], []
    for at in range(x.ndim):
        if (dims is not None and at not in dims) or x.shape[at] != 1:
            shape.append(x.shape[at])
            strides.append(x.strides[at])
    return _reshape(input, shape=tuple(shape), strides=tuple(strides))


@op(method=True, reshapes=True)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts a dim of size 1 at position `dim` of the result.

    >>> refflow.zeros(2, 3).unsqueeze(-1).shape
    refflow.Size([2, 3, 1])
    """
    return insert_dim(input, wrap_dim(dim, input, extra=1))


def insert_dim(x: Tensor, dim: int) -> Tensor:
    """Does what `unsqueeze` does, for a `dim` that is known to be valid and not negative."""
    shape, strides = x._desc.shape, x._desc.strides
    stride = x._desc.concrete_shape[dim] * strides[dim] if dim < len(shape) else 1
    return _reshape(
        x, shape=(*shape[:dim], 1, *shape[dim:]), strides=(*strides[:dim], stride, *strides[dim:])
    )


def view_dense(x: Tensor, shape: Shape) -> Tensor:
    """Does what `view` does, for a contiguous tensor and a shape that is known to fit."""
    return _reshape(x, shape=shape, strides=dense_strides(shape))


@op(method=True, reshapes=True, aliases=["as_strided_"])
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """Views the storage with any size, strides and offset that stay in bounds.

    Elements may overlap.
    """
    meta = input._desc.restrided(size, stride)
    start = input.itemsize * input.storage_offset()
    start = start if storage_offset is None else storage_offset * input.itemsize
    if start < 0 or (meta.numel and start + meta.nbytes > input._storage.nbytes):
        raise RuntimeError(
            f"size {tuple(size)} with stride {tuple(stride)} at storage_offset "
            f"{start // input.itemsize} is out of bounds for a storage of "
            f"{input._storage.nbytes // input.itemsize} elements"
        )
    return input._window(meta, start - input._offset)


@op("Tensor.")
def _window(self: Tensor, meta: Any, shift: int) -> Tensor:
    """Returns a view with the metadata `meta` that starts `shift` bytes after this tensor.

    The caller checks the bounds.
    """
    return _as_strided(self, meta=meta, shift=shift)


@view_primitive(
    x=lambda grad, x_meta, meta, shift: gradient_through_memory(grad, x_meta, meta, shift)
)
def _as_strided(x: TensorMeta, *, meta: TensorMeta, shift: int) -> tuple[TensorMeta, int]:
    return meta, shift // meta.dtype.itemsize


@op(method=True)
def ravel(input: Tensor) -> Tensor:
    """Returns all elements as a contiguous vector, which is a view if possible."""
    return input.contiguous().view(-1)


@op(method=True)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Splits one dim into several, of which one may be -1. This is the inverse of `flatten`.

    >>> refflow.zeros(2, 12).unflatten(1, (3, -1)).shape
    refflow.Size([2, 3, 4])
    """
    dim = wrap_dim(dim, input)
    if not sizes or not input.ndim:
        raise RuntimeError(f"cannot unflatten shape {tuple(input.shape)} into sizes {tuple(sizes)}")
    shape = input._desc.shape
    resolved = resolve_shape(tuple(sizes), input._desc.restrided((shape[dim],), (1,)))
    return input.view(replace_dim(shape, dim, *resolved))
