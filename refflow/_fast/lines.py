"""Plans for the kernels that work along lines: see csrc/kernels/lines.h."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from refflow._fast import loops
from refflow._fast.native import ffi, kernel_of
from refflow._fast.staging import dense_in, staged
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape

_NARROW_INTEGERS = dtypes.bool, dtypes.uint8, dtypes.int8, dtypes.int16


def mapping(name: str, result: Layout, *operands: Layout, dims: Shape) -> Kernel:
    """For a result with the shape of the operands."""
    return _over_lines(name, [result, *operands], dims, _nesting(result, dims))


def reducing(name: str, result: Layout, x: Layout, *, dims: Shape, **fields: Any) -> Kernel:
    layouts = [with_dims_kept(result, x, dims), x]
    return _over_lines(name, layouts, dims, _nesting(x, dims), **fields)


def find_extreme(indices: Layout, x: Layout, *, dims: Shape, largest: bool) -> Kernel:
    order = _nesting(x, dims) if len(dims) == 1 else list(reversed(range(x.ndim)))
    layouts = [with_dims_kept(indices, x, dims), x]
    return _over_lines("find_extreme", layouts, dims, order, descending=largest)


def argsort(indices: Layout, x: Layout, *, dim: int, descending: bool, k: int = 0) -> Kernel:
    """Gives as many of each line's indices as there is room for."""
    indices = indices if indices.ndim else indices.restrided((1,), (1,))
    fields = {"kept": indices.shape[dim], "descending": descending}
    return _over_lines("argsort", [indices, x], (dim,), _nesting(x, (dim,)), **fields)


def count_up(result: Layout, *, n: int) -> Kernel:
    return kernel_of(_plan("count_up", result.dtype, length=n), 1)


def _nesting(leader: Layout, dims: Shape) -> list[int]:
    """The dims, innermost first: as they lie in `leader`, if `dims` are neighbours there."""
    order = leader.memory_order
    long = [dim for dim in order if leader.shape[dim] > 1]
    places = [place for place, dim in enumerate(long) if dim in dims]
    if places and places[-1] - places[0] >= len(places):
        order.sort(key=lambda dim: dim not in dims)
    return order


def _over_lines(
    name: str, layouts: Sequence[Layout], dims: Shape, order: Sequence[int], **fields: Any
) -> Kernel:
    """The first layout is the result's. All are brought to that order of dims."""
    shape = layouts[1].shape
    places = [place for place, dim in enumerate(order) if dim in dims and shape[dim] > 1]
    inner = prod(shape[dim] for dim in order[: min(places, default=0)])
    length = prod(shape[dim] for dim in dims)
    wanted = [dense_in(order, layout, _computed_in(layout.dtype)) for layout in layouts]
    outer = layouts[1].numel // (length * inner)
    plan = _plan(name, wanted[1].dtype, outer=outer, length=length, inner=inner, **fields)
    return staged(plan, layouts, wanted)


def _computed_in(dtype: dtypes.dtype) -> dtypes.dtype:
    return dtypes.int32 if dtype in _NARROW_INTEGERS else dtypes.accumulator(dtype)


def _plan(name: str, dtype: dtypes.dtype, **fields: Any) -> Any:
    kernel = ffi.cast("Kernel", loops.export(name, dtype).address)
    return ffi.new("LinesPlan *", {"kernel": kernel, **fields})


def with_dims_kept(result: Layout, x: Layout, dims: Sequence[int]) -> Layout:
    """The result with the rank of `x`. That only adds or drops dims of size 1."""
    pairs = zip(result.shape, result.strides, strict=True)
    strides = (stride for size, stride in pairs if size > 1)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return result.restrided(shape, [next(strides) if size > 1 else 0 for size in shape])
