"""Plans for reading and writing by index: csrc/kernels/indexing.c and nonzero.c."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from refflow._fast import loops
from refflow._fast.allocator import allocator
from refflow._fast.loops import TASK_ELEMENTS, Unsupported
from refflow._fast.native import DeclinedError, find, kernel_of, lib, new_plan
from refflow._fast.pointwise import copy_kernel
from refflow._fast.staging import as_float32, contiguous, staged
from refflow.core import arrays, dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape, dense
from refflow.core.loops import Loop, fewest, loops_of
from refflow.core.tensor import Tensor, from_array
from refflow.ops.gathering import check_bounds
from refflow.ops.nn.embedding import _one_hot
from refflow.ops.rules.dims import broadcast_shapes, replaced

INDEXED, INDICES, VALUES = range(3)  # the arrays of a walk
_SHORTEST_PART = 64  # of a row that threads share
_ENOUGH_TO_SHARE = 16

_Prepare = Callable[..., Tensor]
"""Checks a call's indices, and returns them as one."""


class _Places(NamedTuple):
    """The elements that a call names. Their `shape` is that of the values read or written."""

    shape: Shape
    strides: Shape  # of the indexed array, for each dim of `shape`; 0 where an index decides
    indices: Layout  # which broadcasts to `shape`
    size: int  # the index is below this
    stride: int  # and a step of it goes so many elements


def _walker(loop: Any, nest: list[Loop], shareable: Sequence[int], **fields: int) -> Kernel:
    """Runs a loop of indexing.c. Threads share the outermost of the loops given that is long."""
    nest = nest + [Loop(1, (0, 0, 0))] * max(1, 2 - len(nest))
    shared = max(
        shareable, key=lambda at: (min(nest[at].size, _ENOUGH_TO_SHARE), at), default=len(nest) - 1
    )
    others = prod(each.size for each in nest) // nest[shared].size
    grain = max(-(-TASK_ELEMENTS // others), 1 if shared else _SHORTEST_PART)
    fields |= {"shared": shared, "grain": grain}
    plan = new_plan("IndexPlan", "by_index", loop=loop.address, walk=loops.walk(nest), **fields)
    return kernel_of(plan, 3)


def _checker(index: Layout, size: int, wraps: bool, complain: Callable[[Any], object]) -> _Prepare:
    """`complain` is given the indices if one is out of range, and raises as the reference does."""
    if index.dtype is not dtypes.int64:
        raise Unsupported
    distinct = [each for each in loops_of(index.shape, [index] * 3) if each.strides[INDICES]]
    nest = loops.coalesce(distinct, INDICES)
    lowest = -size if wraps else 0
    check = _walker(find("check_indices"), nest, range(len(nest)), size=size, lowest=lowest)

    def checked(index: Tensor) -> Tensor:
        try:
            check(index, index, index)
        except DeclinedError:
            complain(arrays.read(index))
            raise
        return index

    return checked


def _dim_checker(
    index: Layout, x: Layout, dim: int, wraps: bool, error: type[Exception] = IndexError
) -> _Prepare:
    size = x.shape[dim]
    return _checker(index, size, wraps, lambda found: check_bounds(found, dim, size, wraps, error))


def _folder(
    x: Layout, indices: Sequence[Layout], first: int, checks: Sequence[_Prepare], folded: Layout
) -> _Prepare:
    """Makes one index of several, which counts the elements of memory from the first of `x`."""
    zero, allocate, folds = from_array(np.zeros((), np.int64)), allocator(folded), []
    for dim, index in enumerate(indices, first):
        so_far = zero._layout if dim == first else folded
        nest = loops.coalesce(loops_of(folded.shape, [folded, index, so_far]), INDEXED)
        fields = {"size": x.shape[dim], "stride": x.strides[dim]}
        folds.append(_walker(find("fold_indices"), nest, range(len(nest)), **fields))

    def fold(*indices: Tensor) -> Tensor:
        result, so_far = allocate(), zero
        for check, add, index in zip(checks, folds, indices, strict=True):
            add(result, check(index), so_far)
            so_far = result
        return result

    return fold


def _slices(
    x: Layout, indices: Sequence[Layout], first: int, wraps: bool
) -> tuple[_Places, _Prepare]:
    """One index for each slice, as `take` has them."""
    checks = [_dim_checker(index, x, dim, wraps) for dim, index in enumerate(indices, first)]
    if len(indices) == 1:
        index, size, stride, prepare = indices[0], x.shape[first], x.strides[first], checks[0]
    else:
        index = dense(broadcast_shapes(*(each.shape for each in indices)), dtypes.int64)
        size, stride = x.nbytes // x.dtype.itemsize, 1
        prepare = _folder(x, indices, first, checks, index)
    end = first + len(indices)
    after = x.ndim - end
    shape = (*x.shape[:first], *index.shape, *x.shape[end:])
    strides = (*x.strides[:first], *[0] * index.ndim, *x.strides[end:])
    index = index.restrided((*index.shape, *[1] * after), (*index.strides, *[0] * after))
    return _Places(shape, strides, index, size, stride), prepare


def _along(x: Layout, index: Layout, dim: int) -> _Places:
    """One index for each element, as `gather` has them."""
    strides = replaced(x.strides, dim, 0)
    return _Places(index.shape, strides, index, x.shape[dim], x.strides[dim])


def _elements(x: Layout, index: Layout, dim: int) -> tuple[_Places, _Prepare]:
    return _along(x, index, dim), _dim_checker(index, x, dim, False, RuntimeError)


def _mover(action: str, places: _Places, values: Layout) -> Kernel:
    """Takes the indexed tensor, the index and the values."""
    dtype = part = values.dtype
    if action in ("take", "put"):
        part = dtypes.BY_NAME[f"int{8 * min(dtype.itemsize, 8)}"]
    elif dtype.is_complex:
        part = dtypes.BY_NAME[f"float{4 * dtype.itemsize}"]
    indexed = values.restrided(places.shape, places.strides)
    given = loops_of(places.shape, [indexed, places.indices, values])[::-1]
    given = [each for each in given if each.size > 1]
    # Along an expanded dim of the values, the indexed array is the one whose memory matters.
    nest = sorted(given, key=lambda each: each.strides[VALUES] or each.strides[INDEXED] or np.inf)
    if action != "take":  # writes that may meet keep their order
        in_order = (each for each in given if not each.strides[INDEXED])
        nest = [each if each.strides[INDEXED] else next(in_order) for each in nest]
    nest = fewest([Loop(dtype.itemsize // part.itemsize, (part.itemsize, 0, part.itemsize)), *nest])
    shareable = [at for at, each in enumerate(nest) if action == "take" or each.strides[INDEXED]]
    stride = places.stride * dtype.itemsize
    return _walker(loops.export(action, part), nest, shareable, size=places.size, stride=stride)


def _shaped(result: Layout, shape: Shape) -> Layout:
    """A result may be 0-d where the operands have one dim."""
    if result.may_overlap or (result.shape != shape and result.numel > 1):
        raise Unsupported
    return result if result.shape == shape else dense(shape, result.dtype)


def _reader(result: Layout, x: Layout, places: _Places, prepare: _Prepare) -> Kernel:
    if result.dtype is not x.dtype:
        raise Unsupported
    move = _mover("take", places, _shaped(result, places.shape))
    return lambda result, x, *indices: move(x, prepare(*indices), result)


def _writer(
    action: str,
    result: Layout,
    x: Layout,
    values: Layout,
    locate: Callable[[Layout], tuple[_Places, _Prepare]],
) -> Kernel:
    if not result.dtype is x.dtype is values.dtype:
        raise Unsupported
    result = _shaped(result, x.shape)
    if action != "put" and dtypes.accumulator(x.dtype) is not x.dtype:
        return _in_float32(action, result, x, values, locate)
    places, prepare = locate(result)
    move, start = _mover(action, places, values), copy_kernel(result, x)

    def write(result: Tensor, x: Tensor, *rest: Tensor) -> None:
        index = prepare(*rest[:-1])
        if result is not x:
            start(result, x)
        move(result, index, rest[-1])

    return write


def _in_float32(action: str, result: Layout, x: Layout, values: Layout, locate: Any) -> Kernel:
    """So that a sum of 16-bit floats is rounded once."""
    wide, wide_values = as_float32(result), as_float32(values)
    write = _writer(action, wide, wide, wide_values, locate)
    allocate, allocate_values = allocator(wide), allocator(wide_values)
    widen, widen_values = copy_kernel(wide, x), copy_kernel(wide_values, values)
    narrow = copy_kernel(result, wide)

    def run(result: Tensor, x: Tensor, *rest: Tensor) -> None:
        total, terms = allocate(), allocate_values()
        widen(total, x)
        widen_values(terms, rest[-1])
        write(total, total, *rest[:-1], terms)
        narrow(result, total)

    return run


def take(
    result: Layout, x: Layout, indices: Sequence[Layout], *, first: int, wraps: bool
) -> Kernel:
    return _reader(result, x, *_slices(x, indices, first, wraps))


def take_along(result: Layout, x: Layout, index: Layout, *, dim: int) -> Kernel:
    return _reader(result, x, *_elements(x, index, dim))


def put(
    action: str,
    result: Layout,
    x: Layout,
    indices: Sequence[Layout],
    values: Layout,
    *,
    first: int,
    wraps: bool,
) -> Kernel:
    return _writer(action, result, x, values, lambda into: _slices(into, indices, first, wraps))


def scatter(
    action: str, result: Layout, x: Layout, index: Layout, src: Layout, *, dim: int
) -> Kernel:
    return _writer(action, result, x, src, lambda into: _elements(into, index, dim))


def one_hot(result: Layout, x: Layout, *, classes: int) -> Kernel:
    zero, one = (from_array(np.array(value, result.dtype.numpy)) for value in (0, 1))
    check = _checker(x, classes, False, lambda found: _one_hot.body(found, classes=classes))
    index = x.restrided((*x.shape, 1), (*x.strides, 0))
    clear = copy_kernel(result, zero._layout)
    mark = _mover("put", _along(result, index, x.ndim), one._layout)

    def run(result: Tensor, x: Tensor) -> None:
        check(x)
        clear(result, zero)
        mark(result, x, one)

    return run


def nonzero(result: Layout, x: Layout) -> Kernel:
    if x.ndim > lib.MAX_DIMS or x.dtype is not dtypes.bool:
        raise Unsupported
    fields = {"count": x.numel, "found": result.shape[0], "ndim": x.ndim, "sizes": x.shape}
    wanted = dense(result.shape, dtypes.int64, order=(0, 1)), contiguous(x)
    return staged(new_plan("NonzeroPlan", "nonzero", **fields), [result, x], wanted)
