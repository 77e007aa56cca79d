"""Factories that make a tensor of a given shape. Each takes the keywords in `Options`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Unpack

from refflow.core import state
from refflow.core.dispatch.arguments import Ints, Options
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy, uninitialised
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import TensorMeta, dense, memory_format
from refflow.core.tensor.promotion import dtype_of_number
from refflow.ops.creation.options import create, create_like
from refflow.ops.rules.dims import parse_varargs
from refflow.ops.rules.operands import checked_constant
from refflow.ops.shape.diagonals import band


def _unset(meta: TensorMeta) -> Tensor:
    return mark_unset(uninitialised(meta))


def mark_unset(x: Tensor) -> Tensor:
    """Under `use_deterministic_algorithms`, fills new memory with NaN or the largest integer."""
    determinism, dtype = state.process.determinism, x.dtype
    if determinism.is_enabled and determinism.fills_memory:
        x.fill_(math.nan if dtype.is_inexact else dtype is dtypes.bool or dtypes.iinfo(dtype).max)
    return x


def _filled(value: Number) -> Callable[[TensorMeta], Tensor]:
    return lambda meta: copy(meta, checked_constant(value, meta.dtype, "fill_value"))


@op(out=True)
def empty(
    *size: Ints, memory_format: memory_format | None = None, **options: Unpack[Options]
) -> Tensor:
    """Returns an uninitialised tensor.

    In deterministic mode it is filled with NaN or the largest integer.

    >>> refflow.empty(2, 3).shape
    refflow.Size([2, 3])
    """
    return create(options, parse_varargs(size), _unset, format=memory_format)


@op(out=True)
def zeros(*size: Ints, **options: Unpack[Options]) -> Tensor:
    """Returns a tensor of zeros.

    >>> refflow.zeros(2, 3)
    tensor([[0., 0., 0.],
            [0., 0., 0.]])
    """
    return create(options, parse_varargs(size), _filled(0))


@op(out=True)
def ones(*size: Ints, **options: Unpack[Options]) -> Tensor:
    """Returns a tensor of ones.

    >>> refflow.ones(2, dtype=refflow.int32)
    tensor([1, 1], dtype=refflow.int32)
    """
    return create(options, parse_varargs(size), _filled(1))


@op(out=True)
def full(size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """Returns a tensor filled with `fill_value`, whose Python type decides the default dtype.

    >>> refflow.full((3,), 7)
    tensor([7, 7, 7])
    """
    return create(options, size, _filled(fill_value), dtype_of_number(fill_value))


@op()
def empty_like(
    input: Tensor, *, memory_format: memory_format | None = None, **options: Unpack[Options]
) -> Tensor:
    """Returns an uninitialised tensor with the shape, dtype, device and memory order of `input`."""
    return create_like(options, input, _unset, memory_format)


@op()
def zeros_like(
    input: Tensor, *, memory_format: memory_format | None = None, **options: Unpack[Options]
) -> Tensor:
    """Returns zeros with the shape, dtype, device and memory order of `input`.

    >>> refflow.zeros_like(refflow.tensor([4, 5]))
    tensor([0, 0])
    """
    return create_like(options, input, _filled(0), memory_format)


@op()
def ones_like(
    input: Tensor, *, memory_format: memory_format | None = None, **options: Unpack[Options]
) -> Tensor:
    """Returns ones with the shape, dtype, device and memory order of `input`.

    >>> refflow.ones_like(refflow.tensor([4.0, 5.0]))
    tensor([1., 1.])
    """
    return create_like(options, input, _filled(1), memory_format)


@op()
def full_like(
    input: Tensor,
    fill_value: Number,
    *,
    memory_format: memory_format | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Returns `fill_value` repeated with the shape, dtype, device and memory order of `input`."""
    return create_like(options, input, _filled(fill_value), memory_format)


@op("Tensor.")
def new_empty(self: Tensor, *size: Ints, **options: Unpack[Options]) -> Tensor:
    """Returns an uninitialised tensor with the dtype and device of this tensor."""
    return create(options, parse_varargs(size), _unset, model=self)


@op("Tensor.")
def new_zeros(self: Tensor, *size: Ints, **options: Unpack[Options]) -> Tensor:
    """Returns zeros with the dtype and device of this tensor."""
    return create(options, parse_varargs(size), _filled(0), model=self)


@op("Tensor.")
def new_ones(self: Tensor, *size: Ints, **options: Unpack[Options]) -> Tensor:
    """Returns ones with the dtype and device of this tensor."""
    return create(options, parse_varargs(size), _filled(1), model=self)


@op("Tensor.")
def new_full(
    self: Tensor, size: Sequence[int], fill_value: Number, **options: Unpack[Options]
) -> Tensor:
    """Returns a tensor filled with `fill_value`, with the dtype and device of this tensor."""
    return create(options, size, _filled(fill_value), model=self)


@op()
def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """Returns an uninitialised tensor with these strides, on the smallest storage."""
    return create(options, size, lambda meta: _unset(meta.restrided(size, stride)))


@op("Tensor.")
def new_empty_strided(
    self: Tensor, size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]
) -> Tensor:
    """Calls `empty_strided` with the dtype and device of this tensor."""
    return create(options, size, lambda each: _unset(each.restrided(size, stride)), model=self)


@op(out=True)
def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Returns an `n` by `m` matrix with ones on the diagonal and zeros elsewhere.

    >>> refflow.eye(2, 3)
    tensor([[1., 0., 0.],
            [0., 1., 0.]])
    """

    def identity(meta: TensorMeta) -> Tensor:
        one = _filled(1)(meta.restrided((), ()))
        return band(one.expand(meta.shape), low=0, high=0)

    return create(options, (n, n if m is None else m), identity)


@op()
def empty_permuted(
    size: Sequence[int], physical_layout: Sequence[int], **options: Unpack[Options]
) -> Tensor:
    """Returns an uninitialised tensor with its dims in this memory order, outermost first."""
    if sorted(physical_layout) != list(range(len(size))):
        raise RuntimeError(f"physical_layout {physical_layout} is not an order of {len(size)} dims")
    order = physical_layout[::-1]
    return create(options, size, lambda each: _unset(dense(size, each.dtype, each.device, order)))


@op()
def scalar_tensor(s: Number, **options: Unpack[Options]) -> Tensor:
    """Returns a 0-d tensor. Its default dtype is floating, whatever the type of the number."""
    return create(options, (), _filled(s))
