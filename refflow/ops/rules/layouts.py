"""The layout of a result. Its strides matter: they decide whether a later `view` is possible."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from refflow.core import dtypes
from refflow.core.devices import CPU, device
from refflow.core.layout import Layout, Shape, dense, int_tuple, memory_format, same_ints, strided
from refflow.core.tensor import Tensor
from refflow.ops.rules.dims import broadcast_all, broadcasts_to

CONTIGUOUS = memory_format.contiguous_format
PRESERVE = memory_format.preserve_format
CHANNELS_LAST = {4: memory_format.channels_last, 5: memory_format.channels_last_3d}  # by rank
_NHWC = memory_format.channels_last.order(4)


def fresh(
    x: Tensor,
    shape: Sequence[int],
    dtype: dtypes.dtype | None = None,
    format: memory_format = CONTIGUOUS,
) -> Layout:
    """A dense result on the device of `x`, and by default of its dtype."""
    source = x._layout
    dtype = source.dtype if dtype is None else dtype
    if format is not CONTIGUOUS:
        return dense(shape, dtype, source.device, format.order(len(shape)))
    sizes = int_tuple(shape)
    if source.is_row_major and dtype is source.dtype and same_ints(sizes, source.shape):
        return source
    return dense(sizes, dtype, source.device)


def like(
    x: Tensor, dtype: dtypes.dtype | None = None, format: memory_format | None = None
) -> Layout:
    """A dense result with the shape of `x`, whose dims by default nest in memory as its do."""
    source = x._layout
    dtype = source.dtype if dtype is None else dtype
    if format is not None and format is not PRESERVE:
        return fresh(x, source.shape, dtype, format)
    if source.is_row_major and dtype is source.dtype:
        return source
    if source.is_dense:
        return strided(source.shape, source.strides, dtype, source.device, False, False)
    return dense(source.shape, dtype, source.device, nesting(source.shape, [source]))


def destination(layout: Layout, out: Tensor | None, any_strides: bool = False) -> Layout | Tensor:
    """Where a primitive is to put its result: in `out` if that fits, else in a new tensor.

    A primitive that is elementwise, or that edits its operand, can write with `any_strides`.
    """
    if out is None:
        return layout
    given = out._layout
    if not any_strides:
        return out if given.equals(layout) else layout
    is_alike = given.dtype is layout.dtype and given.device is layout.device
    return out if is_alike and same_ints(given.shape, layout.shape) else layout


@overload
def elementwise(x: Tensor, *others: Tensor, dtype: dtypes.dtype | None = None) -> Layout: ...
@overload
def elementwise(
    x: Tensor, *others: Tensor, dtype: dtypes.dtype | None = None, out: Tensor | None
) -> Layout | Tensor: ...
def elementwise(
    x: Tensor, *others: Tensor, dtype: dtypes.dtype | None = None, out: Tensor | None = None
) -> Layout | Tensor:
    """The result of a pointwise op: the operands' broadcast shape, nested in memory as they are.

    If `out` has that shape and dtype, it is returned instead, for the primitive to write to.
    """
    return destination(_elementwise_layout(x, others, dtype), out, True)


def pointwise_result(x: Tensor, *others: Tensor, **attributes: object) -> Layout:
    """`elementwise`, in the form that `@fused` takes."""
    return _elementwise_layout(x, others, None)


def _elementwise_layout(
    x: Tensor, others: tuple[Tensor, ...], dtype: dtypes.dtype | None
) -> Layout:
    first = x._layout
    dtype = first.dtype if dtype is None else dtype
    if first.is_row_major:  # the usual case, in which the others change nothing
        for operand in others:
            layout = operand._layout
            is_here = layout.device is first.device or _is_number(layout)
            if not (is_here and _follows(layout, first)):
                break
        else:
            return first if dtype is first.dtype else dense(first.shape, dtype, first.device)

    operands = (x, *others)
    layouts = [operand._layout for operand in operands]
    shape, where = broadcast_all([layout.shape for layout in layouts]), common_device(operands)
    if all([same_ints(layout.shape, shape) for layout in layouts]):
        if all([layout.is_contiguous for layout in layouts]):
            return dense(shape, dtype, where)
        if len(shape) == 4 and all([layout.is_dense_in(_NHWC) for layout in layouts]):
            return dense(shape, dtype, where, _NHWC)
        if all([layout.is_dense and layout.strides == first.strides for layout in layouts]):
            return strided(shape, first.strides, dtype, where, False, False)
    return dense(shape, dtype, where, nesting(shape, layouts))


def _follows(layout: Layout, first: Layout) -> bool:
    """Whether an operand leaves the shape and the strides of a row-major `first` as they are."""
    if layout.is_contiguous and same_ints(layout.shape, first.shape):
        return True
    # `first` decides the order of any two dims, unless one of them has size 1.
    is_decided = layout.is_row_major or 1 not in first.shape
    return is_decided and broadcasts_to(layout.shape, first.shape)


def _is_number(layout: Layout) -> bool:
    return layout.ndim == 0 and layout.device is CPU


def common_device(operands: Sequence[Tensor]) -> device:
    """0-d `cpu` tensors mix with any device. The primitive checks that the others agree."""
    for operand in operands:
        if operand._layout.device is not CPU:
            return operand._layout.device
    return CPU


def broadcast_strides(layout: Layout, shape: Shape) -> Shape:
    """The strides with which `layout` reads as `shape`: 0 along every dim that is stretched."""
    added = len(shape) - layout.ndim
    strides = [0] * len(shape)
    for dim in range(layout.ndim):
        if layout.shape[dim] == shape[added + dim]:
            strides[added + dim] = layout.strides[dim]
    return tuple(strides)


def nesting(shape: Shape, layouts: Sequence[Layout]) -> list[int]:
    """The dims, innermost first. For each pair, the first layout that tells them apart decides."""
    all_strides = [broadcast_strides(layout, shape) for layout in layouts]
    # An insertion sort, because the comparison is not transitive when some pairs are undecided.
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
    """1 if `dim` lies outside `other`, -1 if it lies inside, and 0 if no layout says."""
    for strides in all_strides:
        own, others = strides[dim], strides[other]
        if own and others:
            if own != others:
                return 1 if own > others else -1
            if shape[dim] > shape[other]:
                return 1
    return 0


def apparent_format(x: Tensor) -> memory_format:
    """Channels-last if the strides of `x` grow in that order, gaps or not; else contiguous."""
    layout = x._layout
    format, shape, strides = CHANNELS_LAST.get(layout.ndim), layout.shape, layout.strides
    if format is None or not layout.numel or not strides[1]:
        return CONTIGUOUS
    if layout.is_row_major and layout.numel > shape[0] * shape[1] > shape[0]:
        return CONTIGUOUS
    reach = strides[1]
    for dim in format.order(x.ndim):
        # When only the batch is larger than 1, both formats fit, and contiguous wins.
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return CONTIGUOUS
        reach = strides[dim] * shape[dim]
    return format
