"""Copies to another dtype, device or memory format, and copies into an existing tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from refflow.core.dispatch.arguments import convert
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy as _copy
from refflow.core.messages import warn
from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import memory_format
from refflow.core.tensor.storage import PinnedRegion
from refflow.ops.rules.dims import broadcasts_to
from refflow.ops.rules.operands import checked_constant, constant
from refflow.ops.rules.result_meta import (
    CONTIGUOUS,
    PRESERVE,
    contiguous_like,
    dense_like,
    suggest_memory_format,
)


@op(method=True)
def clone(input: Tensor, *, memory_format: memory_format | None = None) -> Tensor:
    """Returns a copy. By default its dims have the same order in memory as those of `input`.

    >>> x = refflow.tensor([1, 2])
    >>> x.clone().add_(10), x
    (tensor([11, 12]), tensor([1, 2]))
    """
    return _copy(dense_like(input, None, memory_format), input)


@op("Tensor.")
def contiguous(self: Tensor, memory_format: memory_format = CONTIGUOUS) -> Tensor:
    """Returns this tensor if it is contiguous in `memory_format`, and otherwise a copy that is.

    >>> x = refflow.zeros(2, 3).t()
    >>> x.stride(), x.contiguous().stride()
    ((1, 3), (2, 1))
    """
    if self.is_contiguous(None if memory_format is CONTIGUOUS else memory_format):
        return self
    return _copy(contiguous_like(self, self._desc.shape, None, memory_format), self)


@op("Tensor.")
def to(
    self: Tensor,
    *targets: Any,
    tensor: Tensor | None = None,
    device: Device | None = None,
    dtype: dtypes.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: memory_format | None = None,
) -> Tensor:
    """Converts this tensor to another dtype or device, or to those of another tensor.

    If nothing changes, the tensor itself is returned. Floats are truncated when cast to integers,
    and complex numbers lose their imaginary part when cast to real ones.

    >>> refflow.tensor([1.9, -1.9]).to(refflow.int64)
    tensor([ 1, -1])
    """
    targets = targets if tensor is None else (tensor, *targets)
    device, dtype, flags = parse_targets(targets, device, dtype)
    where = self.device if device is None else devices.placed(device)
    # As a positional argument, `copy` follows `non_blocking`.
    must_copy = copy or (len(flags) > 1 and flags[1])
    if non_blocking or (flags and flags[0]):
        with _allowing_late_read(self, where):
            return _converted(self, dtype or self.dtype, where, memory_format, must_copy)
    return _converted(self, dtype or self.dtype, where, memory_format, must_copy)


@contextmanager
def _allowing_late_read(x: Tensor, where: devices.device) -> Iterator[None]:
    """Lets an upload in the block read a pinned tensor in place, without the host waiting."""
    if where.type != "cuda" or not isinstance(owner := x._storage.owner, PinnedRegion):
        yield
        return
    owner.allows_late_read = True
    try:
        yield
    finally:
        owner.allows_late_read = False


def _converted(
    x: Tensor, dtype: dtypes.dtype, where: devices.device, format: memory_format | None, copy: bool
) -> Tensor:
    source = x._desc
    keeps_format = format is None or format in (PRESERVE, suggest_memory_format(x))
    if dtype is source.dtype and where is source.device and keeps_format and not copy:
        return x
    _warn_if_imag_is_lost(source.dtype, dtype)
    result = dense_like(x, dtype, format)
    return _copy(result if where is source.device else result.replace(device=where), x)


def _warn_if_imag_is_lost(source: dtypes.dtype, target: dtypes.dtype) -> None:
    if source.is_complex and not target.is_complex and target is not dtypes.bool:
        warn(f"casting {source.name} to {target.name} discards the imaginary part")


def parse_targets(
    targets: Sequence[Any], device: Device | None, dtype: dtypes.dtype | None
) -> tuple[Device | None, dtypes.dtype | None, list[bool]]:
    """Sorts the positional arguments of `to` by their types: a device, a dtype and some flags."""
    flags = []
    for target in targets:
        if isinstance(target, dtypes.dtype):
            dtype = target
        elif isinstance(target, (devices.device, str)):
            device = devices.device(target)
        elif isinstance(target, Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, bool):
            flags.append(target)
        elif isinstance(target, type):
            dtype = convert("dtype", target, "dtype")
        elif target is not None:
            device = convert("device", target, "Device")
    return device, dtype, flags


@op("Tensor.")
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """Converts this tensor to the dtype and the device of `other`."""
    return _converted(self, other._desc.dtype, other._desc.device, None, False)


@op("Tensor.")
def cpu(self: Tensor, memory_format: memory_format | None = None) -> Tensor:
    """Returns this tensor on the `cpu` device, and copies it only if necessary."""
    return _converted(self, self._desc.dtype, devices.CPU, memory_format, False)


@op("Tensor.")
def cuda(
    self: Tensor,
    device: Device | None = None,
    non_blocking: bool = False,
    memory_format: memory_format | None = None,
) -> Tensor:
    """Returns this tensor on a GPU, and copies it only if necessary."""
    if device is not None and devices.device(device).type != "cuda":
        raise RuntimeError(f"device must be a cuda device, not {device}")
    where = "cuda" if device is None else device
    return self.to(where, non_blocking=non_blocking, memory_format=memory_format)


def _cast_method(name: str, dtype: dtypes.dtype) -> None:
    def cast(self: Tensor, memory_format: memory_format | None = None) -> Tensor:
        if self.dtype is dtype and memory_format is None:
            return self
        return _converted(self, dtype, self.device, memory_format, False)

    cast.__doc__ = f"Casts this tensor to {dtype.name}."
    op(f"Tensor.{name}")(cast)


for _name, _dtype in dtypes.BY_METHOD.items():
    _cast_method(_name, _dtype)


@op("Tensor.", mutates=True)
def copy_(self: Tensor, other: Tensor | Number, non_blocking: bool = False) -> Tensor:
    """Overwrites this tensor with `other`, which is broadcast, cast and moved as needed.

    >>> refflow.zeros(3).copy_(refflow.tensor([7]))
    tensor([7., 7., 7.])
    """
    other = other if isinstance(other, Tensor) else constant(other, self.dtype)
    if not broadcasts_to(other._desc.shape, self._desc.shape):
        raise RuntimeError(
            f"other of shape {tuple(other.shape)} does not broadcast to shape {tuple(self.shape)}"
        )
    _warn_if_imag_is_lost(other.dtype, self.dtype)
    if non_blocking:
        with _allowing_late_read(other, self.device):
            return _copy(self, other)
    return _copy(self, other)


@op()
def fill(input: Tensor, value: Tensor | Number) -> Tensor:
    """Returns a tensor like `input` that is filled with `value`. The gradient of `input` is 0."""
    return input.clone().fill_(value)


@op(method=True, mutates=True)
def fill_(input: Tensor, value: Tensor | Number) -> Tensor:
    """Sets every element to `value`."""
    if not isinstance(value, Tensor):
        value = checked_constant(value, input.dtype)
    elif value.ndim:
        raise RuntimeError(f"value must be a number or 0-d, not of shape {tuple(value.shape)}")
    elif input.ndim:
        value = value.clone()  # It may be an element of `input`.
    return _copy(input, value)


@op(method=True, mutates=True)
def zero_(input: Tensor) -> Tensor:
    """Sets every element to 0."""
    return _copy(input, constant(0, input.dtype))


@op("Tensor.", mutates=True)
def apply_(self: Tensor, callable: Callable[..., Any]) -> Tensor:
    """Replaces each element `x` with `callable(x)`.

    This calls Python for every element, so it is slow.
    """
    return _mapped(callable, self)


@op("Tensor.", mutates=True)
def map_(self: Tensor, tensor: Tensor, callable: Callable[..., Any]) -> Tensor:
    """Replaces each element `x` with `callable(x, y)`, for the matching `y` of `tensor`."""
    return _mapped(callable, self, tensor)


@op("Tensor.", mutates=True)
def map2_(self: Tensor, x: Tensor, y: Tensor, callable: Callable[..., Any]) -> Tensor:
    """Replaces each element with `callable` of it and the matching elements of `x` and `y`."""
    return _mapped(callable, self, x, y)


def _mapped(function: Callable[..., Any], target: Tensor, *others: Tensor) -> Tensor:
    operands = target, *others
    if any(x.requires_grad for x in operands):
        raise RuntimeError("a Python function has no gradient; call detach() first")
    if any(x.dtype is not target.dtype for x in others):
        raise TypeError(f"the dtypes must be the same, not {[x.dtype.name for x in operands]}")
    elements = (x.expand_as(target).flatten().tolist() for x in operands)
    target.data.copy_(target.new_tensor(list(map(function, *elements))).view(target.shape))
    return target
