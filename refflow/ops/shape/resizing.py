"""Ops that give a tensor another size or other memory.

Autograd does not record the in-place ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.outputs import reserve
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import memory_format
from refflow.ops.creation.factories import mark_unset
from refflow.ops.creation.storages import elements_of
from refflow.ops.rules.dims import parse_varargs
from refflow.ops.rules.operands import same_dtype
from refflow.ops.rules.result_meta import (
    CONTIGUOUS,
    PRESERVE,
    contiguous_like,
    suggest_memory_format,
)


def _check_unrecorded(x: Tensor) -> None:
    if x.requires_grad:
        raise RuntimeError("a tensor that requires grad cannot be resized or given other memory")


@op("Tensor.", mutates=True)
def resize_(self: Tensor, *size: Ints, memory_format: memory_format | None = None) -> Tensor:
    """Resizes in place, by reading the tensor's memory as a dense array of `size`.

    The old strides are ignored. If more memory is needed, the storage grows, also for its other
    views, and the new part is uninitialised. A storage that NumPy or another process shares cannot
    grow.
    """
    shape = parse_varargs(size)
    if shape == self.shape and memory_format is None:
        return self
    if shape != self.shape:
        _check_unrecorded(self)
    meta = contiguous_like(self, shape, format=memory_format or CONTIGUOUS).replace(
        conj=self.is_conj(), neg=self.is_neg()
    )
    had = self._storage.nbytes // self.itemsize
    reserve(self, meta.nbytes)
    if added := self._storage.nbytes // self.itemsize - had:
        mark_unset(self.data.as_strided([added], [1], had))
    self._desc = meta
    self._counter.version += 1
    return self


@op(method=True, mutates=True)
def resize_as_(
    input: Tensor, the_template: Tensor, *, memory_format: memory_format | None = None
) -> Tensor:
    """Resizes in place to the shape of another tensor."""
    format = suggest_memory_format(the_template) if memory_format is PRESERVE else memory_format
    return input.resize_(the_template.shape, memory_format=format)


@op("Tensor.")
def resize(self: Tensor, *sizes: int) -> Tensor:
    """Returns `contiguous().view(sizes)`.

    Unlike `resize_`, this old spelling keeps every element.
    """
    if min(sizes, default=0) < 0:
        raise RuntimeError(f"no size may be negative, as in {sizes}")
    return self.contiguous().view(sizes)


@op("Tensor.")
def resize_as(self: Tensor, tensor: Tensor) -> Tensor:
    """Applies `resize` with the shape of another tensor."""
    return resize(self, *tensor.shape)


@op("Tensor.", mutates=True)
def set_(
    self: Tensor,
    source: Any = None,
    storage_offset: int | None = None,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Makes this tensor share the memory of another tensor or of a storage.

    The size, strides and offset are those of `source`, unless they are given. A storage that is too
    small for them grows.
    """
    if is_grad_enabled():
        _check_unrecorded(self)
    source = self.new_empty(0) if source is None else source
    if not isinstance(source, Tensor):
        source = elements_of(source, self)
    same_dtype(self=self, source=source)
    if size is not None:
        start = source.storage_offset() + (storage_offset or 0)
        meta = source._desc.restrided(size, stride or contiguous_like(source, size).strides)
        reserve(source, meta.numel and (storage_offset or 0) * source.itemsize + meta.nbytes)
        source = source.as_strided(meta.shape, meta.strides, start)
    self.data = source
    self._counter.version += 1
    return self


@op("Tensor.")
def is_set_to(self: Tensor, tensor: Tensor) -> bool:
    """Returns whether both tensors have the same storage, offset, shape and strides."""
    mine, other = ((x._storage, x._offset, x.shape, x.stride()) for x in (self, tensor))
    return mine == other
