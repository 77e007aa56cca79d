"""The layout of a result. Its strides matter: they decide whether a later `view` is possible."""

from __future__ import annotations

from collections.abc import Sequence

from refflow.core import dtypes
from refflow.core.devices import CPU, device
from refflow.core.layout import Layout, Shape, dense, memory_format, strided
from refflow.core.tensor import Tensor
from refflow.ops.rules.dims import broadcast_shapes

CONTIGUOUS = memory_format.contiguous_format
PRESERVE = memory_format.preserve_format
CHANNELS_LAST = {4: memory_format.channels_last, 5: memory_format.channels_last_3d}  # by rank


def fresh(
    x: Tensor,
    shape: Sequence[int],
    dtype: dtypes.dtype | None = None,
    format: memory_format = CONTIGUOUS,
) -> Layout:
    """A dense result on the device of `x`, and by default of its dtype."""
    return dense(shape, dtype or x.dtype, x.device, format.order(len(shape)))


def like(
    x: Tensor, dtype: dtypes.dtype | None = None, format: memory_format | None = None
) -> Layout:
    """A dense result with the shape of `x`, whose dims by default nest in memory as its do."""
    if format not in (None, PRESERVE):
        return fresh(x, x.shape, dtype, format)
    source, dtype = x._layout, dtype or x.dtype
    if source.is_dense:
        return strided(source.shape, source.strides, dtype, x.device, False, False)
    return dense(source.shape, dtype, x.device, nesting(source.shape, [source]))


def elementwise(*operands: Tensor, dtype: dtypes.dtype | None = None) -> Layout:
    """The result of a pointwise op: the operands' broadcast shape, nested in memory as they are."""
    layouts = [operand._layout for operand in operands]
    shape = broadcast_shapes(*(layout.shape for layout in layouts))
    dtype, where = dtype or operands[0].dtype, common_device(operands)
    if all(layout.shape == shape for layout in layouts):
        if all(layout.is_contiguous for layout in layouts):
            return dense(shape, dtype, where)
        if len(shape) == 4 and all(x.is_contiguous(CHANNELS_LAST[4]) for x in operands):
            return dense(shape, dtype, where, CHANNELS_LAST[4].order(4))
        if all(layout.is_dense and layout.strides == layouts[0].strides for layout in layouts):
            return strided(shape, layouts[0].strides, dtype, where, False, False)
    return dense(shape, dtype, where, nesting(shape, layouts))


def common_device(operands: Sequence[Tensor]) -> device:
    """0-d `cpu` tensors mix with any device. The primitive checks that the others agree."""
    return next((x.device for x in operands if x.device is not CPU), CPU)


def broadcast_strides(layout: Layout, shape: Shape) -> Shape:
    """The strides with which `layout` reads as `shape`: 0 along every dim that is stretched."""
    added = len(shape) - layout.ndim
    own = zip(layout.shape, layout.strides, shape[added:], strict=True)
    return (0,) * added + tuple(stride if size == wanted else 0 for size, stride, wanted in own)


def nesting(shape: Shape, layouts: Sequence[Layout]) -> list[int]:
    """The dims, innermost first. Of two dims, the first layout with a view on them decides."""
    all_strides = [broadcast_strides(layout, shape) for layout in layouts]

    def is_outside(dim: int, other: int) -> bool | None:
        for strides in all_strides:
            if strides[dim] and strides[other]:
                if strides[dim] != strides[other]:
                    return strides[dim] > strides[other]
                if shape[dim] > shape[other]:
                    return True
        return None

    # An insertion sort, because the comparison is not transitive when some pairs are undecided.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for place in reversed(range(start)):
            verdict = is_outside(order[place], order[moving])
            if verdict:
                order[place], order[moving], moving = order[moving], order[place], place
            elif verdict is False:
                break
    return order


def apparent_format(x: Tensor) -> memory_format:
    """Channels-last if the strides of `x` grow in that order, gaps or not; else contiguous."""
    format = CHANNELS_LAST.get(x.ndim)
    shape, strides = x.shape, x.stride()
    if format is None or not x.numel() or not strides[1]:
        return CONTIGUOUS
    reach = strides[1]
    for dim in format.order(x.ndim):
        # When only the batch is larger than 1, both formats fit, and contiguous wins.
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return CONTIGUOUS
        reach = strides[dim] * shape[dim]
    return format
