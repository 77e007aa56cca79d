"""Plans for random numbers: csrc/kernels/draws.c, which advances NumPy's twister in place."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from refflow._fast import loops
from refflow._fast.allocator import allocator
from refflow._fast.loops import Unsupported
from refflow._fast.native import ffi, lib, new_plan
from refflow._fast.pointwise import copy_kernel, pointwise_kernel
from refflow.core import arrays, dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, dense
from refflow.core.random import Generator
from refflow.core.tensor import Tensor


@cache
def _knows_the_twister() -> bool:
    """NumPy gives the state's address, but does not promise that words and position lie so."""
    twister = np.random.MT19937(0)
    state: Any = twister.state["state"]
    expected = [*state["key"].tolist(), state["pos"]]
    found = ffi.cast("uint32_t *", twister.ctypes.state_address)
    is_reachable = hasattr(np.random.RandomState(twister), "_bit_generator")
    return is_reachable and all(found[at] == word for at, word in enumerate(expected))


def _drawing(
    name: str, result: Layout, layout: Layout, generator: Generator, **fields: Any
) -> Kernel:
    """Draws in the memory order of `layout`. The result lies otherwise if it is a destination."""
    if not _knows_the_twister() or not layout.is_dense:
        raise Unsupported
    drawn = dtypes.int64 if name in ("integers", "permutation") else dtypes.float64
    fields |= {"count": layout.numel, "itemsize": layout.dtype.itemsize}
    fields["store"] = loops.converter(drawn, layout.dtype)
    fields["reload"] = loops.converter(layout.dtype, drawn)
    plan = new_plan("DrawPlan", name, **fields)
    where = int(ffi.cast("uintptr_t", plan))

    def draw(result: Tensor) -> None:
        storage, engine = result._storage, generator._engine
        twister = engine._bit_generator
        address = (storage.address or storage.to_host()) + result._offset
        with twister.lock:
            lib.run2(where, address, twister.ctypes.state_address)

    vars(draw)["plan"] = plan  # `where` alone would not keep it alive
    if result == layout:
        return draw
    allocate, copy = allocator(layout), copy_kernel(result, layout)

    def draw_and_copy(result: Tensor) -> None:
        draw(values := allocate())
        copy(result, values)

    return draw_and_copy


def uniform(
    result: Layout, *, layout: Layout, low: float, high: float, generator: Generator
) -> Kernel:
    start, end = np.array([low, high], dtypes.accumulator(layout.dtype).numpy)
    first, beyond = map(float, arrays.cast(np.array([low, high]), layout.dtype))
    fields = {"scale": float(end - start), "shift": float(start), "first": first, "beyond": beyond}
    wide = layout.dtype is dtypes.float64
    return _drawing("uniform", result, layout, generator, wide=wide, **fields)


def unit_draws(result: Layout, *, layout: Layout, double: bool, generator: Generator) -> Kernel:
    return _drawing("uniform", result, layout, generator, wide=double, scale=1, beyond=1)


def dropout_mask(result: Layout, *, layout: Layout, p: float, generator: Generator) -> Kernel:
    return _drawing("below", result, layout, generator, wide=True, beyond=1 - p)


def normal(
    result: Layout,
    *,
    layout: Layout,
    mean: float,
    std: float,
    in_blocks: bool,
    generator: Generator,
) -> Kernel:
    """In float64 its own logarithm and sine would show, and a seed is to give one result."""
    if not in_blocks or layout.dtype is dtypes.float64:
        raise Unsupported
    return _drawing("normal", result, layout, generator, scale=std, shift=mean)


def integers(
    result: Layout, *, layout: Layout, low: int, high: int, bits: int, generator: Generator
) -> Kernel:
    if high > 2**63:
        raise Unsupported
    fields = {"low": low, "range": (high - low) % 2**64, "wide": bits == 64}
    return _drawing("integers", result, layout, generator, **fields)


def permutation(result: Layout, *, n: int, generator: Generator) -> Kernel:
    if n >= 2**32:
        raise Unsupported
    return _drawing("permutation", result, dense((n,), dtypes.int64), generator)


def chosen(result: Layout, fraction: Layout, p: Layout) -> Kernel:
    """`fraction < p`, in the result's dtype."""
    mask = dense(result.shape, dtypes.bool, order=result.memory_order)
    allocate, convert = allocator(mask), copy_kernel(result, mask)
    compare = pointwise_kernel("lt", mask, fraction, p)

    def run(result: Tensor, fraction: Tensor, p: Tensor) -> None:
        compare(holds := allocate(), fraction, p)
        convert(result, holds)

    return run
