"""Kernels that rearrange elements, from `cuda_src/shape/`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import Body, Elements, coordinate, copier
from refflow._cuda.kernels.templates.loop_nests import Loop, in_memory_order
from refflow._cuda.kernels.templates.reduction import Reduction
from refflow._cuda.runtime.launch import Launcher, if_aligned, scratch
from refflow._cuda.runtime.source import BLOCK_THREADS, PACK_BYTES, full_grid, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.ops.indexing import masks
from refflow.ops.nn import embedding
from refflow.ops.reductions import order_statistics
from refflow.ops.shape import flipping, joining

FEW_PARTS, MANY_PARTS = 4, 32  # The most that a launch of `cat` takes.
_COUNT = Reduction("count", "a + b", start="0", term="int64(x)")


@backend.implements(joining._cat)
def cat(result: TensorMeta, xs: Sequence[TensorMeta], *, dim: int) -> Kernel:
    step = loops.steps(result)[dim]
    starts = list(accumulate((x.shape[dim] * step for x in xs), initial=0))[:-1]
    walks = [in_memory_order([result.restrided(x.shape, result.strides), x]) for x in xs]

    def in_units(unit: str, walks: list[list[Loop]]) -> Kernel:
        capacity = FEW_PARTS if len(xs) <= FEW_PARTS else MANY_PARTS
        max_loops = loops.capacity(max(walks, key=len))
        definitions = {"UNIT": unit, "CAPACITY": capacity, "MAX_LOOPS": max_loops}
        definitions["OFFSET"] = loops.offset_type([result, *xs])
        source = instantiate("shape/cat.cu", "cat", definitions)
        launches = []
        for first in range(0, len(xs), capacity):
            own = slice(first, first + capacity)
            parts = [
                loops.words(start) + loops.pack(walk, max_loops)
                for start, walk in zip(starts[own], walks[own], strict=True)
            ]
            blocks = min(full_grid(), pieces(max(map(loops.count, walks[own])), BLOCK_THREADS))
            unused = capacity - len(parts)
            table = bytes(8 * unused) + b"".join(parts) + bytes(len(parts[0]) * unused)
            geometry = (blocks, len(parts)), (BLOCK_THREADS,), [result, *xs[own]]
            launches.append((Launcher(source, *geometry, 0, [0], table), own))

        def kernel(result: Tensor, *xs: Tensor) -> None:
            for launch, own in launches:
                launch(result, *xs[own])

        return kernel

    def by_element() -> Kernel:
        return in_units(loops.as_bits(result), walks)

    lanes = PACK_BYTES // result.itemsize
    has_packs = result.numel >= loops.LEAST_PACKED and all(
        inner.strides == (result.itemsize,) * 2
        and inner.size % lanes == 0
        and not any(n % PACK_BYTES for n in (start, *(n for x in outer for n in x.strides)))
        for start, (inner, *outer) in zip(starts, walks, strict=True)
    )
    if not has_packs:
        return by_element()
    packed = in_units("uint128", [[inner.over_tiles(lanes), *outer] for inner, *outer in walks])
    return if_aligned(packed, range(1 + len(xs)), by_element)


@backend.implements(flipping._flip)
def flip(result: TensorMeta, x: TensorMeta, *, dims: Shape) -> Kernel:
    steps = loops.steps(x)
    last = sum((x.shape[dim] - 1) * steps[dim] for dim in dims)
    backwards = tuple(-step if dim in dims else step for dim, step in enumerate(steps))
    body = Body("shape/moves", "Move", [loops.as_bits(x)], loops.words(0, last))
    return Elements(body, x.shape, [result, x], [loops.steps(result), backwards]).kernel()


@backend.implements(embedding._one_hot)
def one_hot(result: TensorMeta, x: TensorMeta, *, classes: int) -> Kernel:
    body = Body("shape/moves", "OneHot", [result.dtype.name, x.dtype.name], loops.words(classes))
    columns = [loops.steps(result), (*loops.steps(x), 0), coordinate(result.ndim, x.ndim)]
    failure = RuntimeError, f"one_hot: class {{value}} is out of range for {classes} classes"
    return Elements(body, result.shape, [result, x], columns, failure=failure).kernel()


@backend.implements(masks._nonzero)
def nonzero(result: TensorMeta, x: TensorMeta) -> Kernel:
    counts = dense(x.shape, dtypes.int64, x.device)
    count, new_counts = _COUNT.scan(counts, x, dims=tuple(range(x.ndim))), scratch(counts)
    assert count
    sizes = [word for size in x.shape for word in loops.divisor(size)]
    body = Body(
        "shape/moves",
        "Nonzero",
        [x.ndim],
        loops.words(result.shape[0], *loops.steps(result), *sizes),
    )
    columns = [(0,) * x.ndim, loops.steps(x), loops.steps(counts), counts.strides]
    write = Elements(body, x.shape, [result, x, counts], columns, leader=2).kernel()

    def kernel(result: Tensor, x: Tensor) -> None:
        counts = new_counts()
        count(counts, x)
        write(result, x, counts)

    return kernel


# These two exist only for their gradients, and copy an operand.


@backend.implements(order_statistics._shared_value)
def shared_value(result: TensorMeta, x: TensorMeta, value: TensorMeta) -> Kernel:
    copy = copier(result, value)
    return lambda result, x, value: copy(result, value)


@backend.implements(embedding._with_sparse_gradient)
def with_sparse_gradient(
    result: TensorMeta, rows: TensorMeta, *others: TensorMeta, **options: object
) -> Kernel:
    copy = copier(result, rows)
    return lambda result, rows, *others: copy(result, rows)
