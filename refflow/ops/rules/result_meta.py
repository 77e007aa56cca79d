"""The shape, dtype and strides of results. Strides decide whether a later `view` is possible."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU, device
from refflow.core.tensor.metadata import (
    Shape,
    TensorMeta,
    concrete,
    dense,
    int_tuple,
    memory_format,
    same_ints,
    strided,
)
from refflow.ops.rules.dims import broadcast_all, broadcasts_to

CONTIGUOUS = memory_format.contiguous_format
PRESERVE = memory_format.preserve_format
# Keyed by rank.
CHANNELS_LAST = {4: memory_format.channels_last, 5: memory_format.channels_last_3d}
_NHWC = memory_format.channels_last.order(4)


def contiguous_like(
    x: Tensor,
    shape: Sequence[int],
    dtype: dtypes.dtype | None = None,
    format: memory_format = CONTIGUOUS,
) -> TensorMeta:
    """Describes a contiguous result on the device of `x`, by default of its dtype."""
    source = x._desc
    dtype = source.dtype if dtype is None else dtype
    if format is not CONTIGUOUS:
        return dense(shape, dtype, source.device, format.order(len(shape)))
    sizes = int_tuple(shape)
    if source.is_row_major and dtype is source.dtype and same_ints(sizes, source.shape):
        return source
    return dense(sizes, dtype, source.device)


def dense_like(
    x: Tensor, dtype: dtypes.dtype | None = None, format: memory_format | None = None
) -> TensorMeta:
    """Describes a dense result with the shape of `x`, by default in the same memory order."""
    source = x._desc
    dtype = source.dtype if dtype is None else dtype
    if format is not None and format is not PRESERVE:
        return contiguous_like(x, source.shape, dtype, format)
    if source.is_row_major and dtype is source.dtype:
        return source
    if source.is_dense:
        return strided(source.shape, source.strides, dtype, source.device, False, False)
    return dense(source.shape, dtype, source.device, stride_order(source.shape, [source]))


def destination(
    meta: TensorMeta, out: Tensor | None, any_strides: bool = False
) -> TensorMeta | Tensor:
    """Returns `out` if a primitive can write its result there, and otherwise `meta`.

    A primitive that is elementwise, or that mutates its operand, can write with `any_strides`.
    """
    if out is None:
        return meta
    given = out._desc
    if not any_strides:
        return out if given.equals(meta) else meta
    is_alike = given.dtype is meta.dtype and given.device is meta.device
    return out if is_alike and same_ints(given.shape, meta.shape) else meta


@overload
def elementwise(x: Tensor, *others: Tensor, dtype: dtypes.dtype | None = None) -> TensorMeta: ...
@overload
def elementwise(
    x: Tensor, *others: Tensor, dtype: dtypes.dtype | None = None, out: Tensor | None
) -> TensorMeta | Tensor: ...
def elementwise(
    x: Tensor, *others: Tensor, dtype: dtypes.dtype | None = None, out: Tensor | None = None
) -> TensorMeta | Tensor:
    """Describes the result of a pointwise op: the broadcast shape, in the operands' memory order.

    If `out` has that shape and dtype, it is returned instead, for the primitive to write to.
    """
    return destination(_elementwise_meta(x, others, dtype), out, True)


def pointwise_result(x: Tensor, *others: Tensor, **attributes: object) -> TensorMeta:
    """Does what `elementwise` does, with the signature that `@decomposition` needs."""
    return _elementwise_meta(x, others, None)


def _elementwise_meta(
    x: Tensor, others: tuple[Tensor, ...], dtype: dtypes.dtype | None
) -> TensorMeta:
    first = x._desc
    dtype = first.dtype if dtype is None else dtype
    if first.is_row_major:  # In the usual case the other operands change nothing.
        for operand in others:
            meta = operand._desc
            is_here = meta.device is first.device or _is_number(meta)
            if not (is_here and _follows(meta, first)):
                break
        else:
            return first if dtype is first.dtype else dense(first.shape, dtype, first.device)

    operands = (x, *others)
    metas = [operand._desc for operand in operands]
    shape, where = broadcast_all([meta.shape for meta in metas]), common_device(operands)
    if all([meta.is_row_major for meta in metas]):
        for meta in metas:
            if meta.dtype is dtype and meta.device is where and same_ints(meta.shape, shape):
                return meta
        return dense(shape, dtype, where)
    if all([same_ints(meta.shape, shape) for meta in metas]):
        if all([meta.is_contiguous for meta in metas]):
            return dense(shape, dtype, where)
        if len(shape) == 4 and all([meta.is_dense_in(_NHWC) for meta in metas]):
            return dense(shape, dtype, where, _NHWC)
        if all([meta.is_dense and meta.strides == first.strides for meta in metas]):
            return strided(shape, first.strides, dtype, where, False, False)
    return dense(shape, dtype, where, stride_order(shape, metas))


def _follows(meta: TensorMeta, first: TensorMeta) -> bool:
    """Returns whether an operand leaves the shape and the strides of a row-major `first` as they
    are.
    """
    if meta.is_contiguous and same_ints(meta.shape, first.shape):
        return True
    # `first` decides the order of any two dims, unless one of them has size 1.
    is_decided = meta.is_row_major or 1 not in first.concrete_shape
    return is_decided and broadcasts_to(meta.shape, first.shape)


def _is_number(meta: TensorMeta) -> bool:
    return meta.ndim == 0 and meta.device is CPU


def common_device(operands: Sequence[Tensor]) -> device:
    """Returns the first device other than `cpu`, since 0-d `cpu` tensors mix with any device.

    The primitive checks that the other operands agree.
    """
    for operand in operands:
        if operand._desc.device is not CPU:
            return operand._desc.device
    return CPU


def broadcast_strides(meta: TensorMeta, shape: Shape) -> Shape:
    """Returns the strides of `meta` broadcast to `shape`, which are 0 along the expanded dims."""
    shape, added = concrete(shape), len(shape) - meta.ndim
    strides = [0] * len(shape)
    for dim in range(meta.ndim):
        if meta.concrete_shape[dim] == shape[added + dim]:
            strides[added + dim] = meta.strides[dim]
    return tuple(strides)


def stride_order(shape: Shape, metas: Sequence[TensorMeta]) -> list[int]:
    """Orders the dims, innermost first.

    For each pair, the first operand whose strides differ decides.
    """
    shape = concrete(shape)
    all_strides = [broadcast_strides(meta, shape) for meta in metas]
    # This is an insertion sort, because the comparison is not transitive when some pairs are
    # undecided.
    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for place in range(start - 1, -1, -1):
            verdict = _compare_dims(order[place], order[moving], shape, all_strides)
            if verdict > 0:
                order[place], order[moving], moving = order[moving], order[place], place
            elif verdict < 0:
                break
    return order


def _compare_dims(dim: int, other: int, shape: Shape, all_strides: list[Shape]) -> int:
    """Returns 1 if `dim` is outside `other` in memory, -1 if it is inside, and 0 if undecided."""
    for strides in all_strides:
        own, others = strides[dim], strides[other]
        if own and others:
            if own != others:
                return 1 if own > others else -1
            if shape[dim] > shape[other]:
                return 1
    return 0


def suggest_memory_format(x: Tensor) -> memory_format:
    """Returns channels-last if the strides of `x` grow in that order, and otherwise contiguous."""
    meta = x._desc
    format, shape, strides = CHANNELS_LAST.get(meta.ndim), meta.concrete_shape, meta.strides
    if format is None or not meta.numel or not strides[1]:
        return CONTIGUOUS
    if meta.is_row_major and meta.numel > shape[0] * shape[1] > shape[0]:
        return CONTIGUOUS
    reach = strides[1]
    for dim in format.order(x.ndim):
        # When only the batch is larger than 1, both formats fit, and contiguous wins.
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return CONTIGUOUS
        reach = strides[dim] * shape[dim]
    return format
