"""Lets a kernel that knows one layout serve them all, by copying the others to that one."""

from __future__ import annotations

from collections.abc import Sequence

from refflow._fast.allocator import allocator
from refflow._fast.loops import Unsupported
from refflow._fast.native import Plan, kernel_of
from refflow._fast.pointwise import copy_kernel
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, dense
from refflow.core.tensor import Tensor


def as_float32(layout: Layout) -> Layout:
    """The layout itself if it is float32. For a 16-bit float, a float32 one in the same order."""
    if layout.dtype is dtypes.float32:
        return layout
    if dtypes.accumulator(layout.dtype) is not dtypes.float32:
        raise Unsupported
    return dense(layout.shape, dtypes.float32, order=layout.memory_order)


def contiguous(layout: Layout) -> Layout:
    return layout if layout.is_contiguous else dense(layout.shape, layout.dtype)


def dense_in(order: Sequence[int], layout: Layout, dtype: dtypes.dtype) -> Layout:
    """A dense layout of this dtype, whose dims nest in `order`, innermost first."""
    fits = layout.dtype is dtype and layout.is_dense_in(order)
    return layout if fits else dense(layout.shape, dtype, order=order)


def with_innermost(dim: int, layout: Layout) -> Layout:
    """A dense layout in which `dim` is innermost and the other dims are row-major."""
    order = [dim, *(other for other in reversed(range(layout.ndim)) if other != dim)]
    return dense_in(order, layout, layout.dtype)


def staged(
    plan: Plan, given: Sequence[Layout], wanted: Sequence[Layout], results: int = 1
) -> Kernel:
    """From a plan for the `wanted` layouts, a kernel for those `given`. The results come first."""
    kernel = kernel_of(plan, len(given))
    pairs = list(enumerate(zip(given, wanted, strict=True)))
    differing = [(at, have, want) for at, (have, want) in pairs if have is not want]
    if not differing:
        return kernel
    allocators = [(at, allocator(want)) for at, _, want in differing]
    copies_in = [(at, copy_kernel(want, have)) for at, have, want in differing if at >= results]
    copies_out = [(at, copy_kernel(have, want)) for at, have, want in differing if at < results]

    def run(*tensors: Tensor) -> None:
        stand_ins = list(tensors)
        for at, allocate in allocators:
            stand_ins[at] = allocate()
        for at, copy in copies_in:
            copy(stand_ins[at], tensors[at])
        kernel(*stand_ins)
        for at, copy in copies_out:
            copy(tensors[at], stand_ins[at])

    return run
