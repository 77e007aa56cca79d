"""Kernels that rearrange elements, from `cuda_src/shape/moves.cuh`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import Body, Elements, coordinate, copier
from refflow._cuda.kernels.templates.reduction import Reduction
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.ops.indexing import masks
from refflow.ops.nn import embedding
from refflow.ops.reductions import order_statistics
from refflow.ops.shape import flipping, joining

_COUNT = Reduction("count", "a + b", start="0", term="int64(x)")


@backend.implements(joining._cat)
def cat(result: TensorMeta, xs: Sequence[TensorMeta], *, dim: int) -> Kernel:
    steps = loops.steps(result)
    parts = []
    for x, start in zip(xs, accumulate((x.shape[dim] for x in xs), initial=0), strict=False):
        body = Body("shape/moves", "Move", [loops.as_bits(x)], loops.words(start * steps[dim], 0))
        columns = [steps, loops.steps(x)]
        parts.append(Elements(body, x.shape, [result, x], columns, results=0, updated=[0]).kernel())

    def kernel(result: Tensor, *xs: Tensor) -> None:
        for part, x in zip(parts, xs, strict=True):
            part(result, x)

    return kernel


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
