"""Kernels that sort and search: the bodies of `cuda_src/reductions/sorting.cuh`."""

from __future__ import annotations

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import (
    Body,
    Elements,
    any_complex,
    coordinate,
    copier,
    without,
)
from refflow._cuda.kernels.templates.loop_nests import loops_of
from refflow._cuda.runtime.launch import Launcher, scratch
from refflow._cuda.runtime.source import BLOCK_THREADS, instantiate
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops.random import distributions
from refflow.ops.reductions import searching, sorting

# A power of two. Ranking this many keys by counting is faster than six merge launches.
FIRST_RUN = 64
MOST_KEPT = 2048  # The most keys that `topk` holds in shared memory. With more, it sorts.


@backend.implements(sorting._argsort)
def argsort(result: TensorMeta, x: TensorMeta, *, dim: int, descending: bool) -> Kernel:
    length, result = x.shape[dim], loops.reshaped(result, x.shape)
    keys = dense(x.shape, x.dtype, x.device, [dim, *(d for d in x.memory_order if d != dim)])
    order = keys.replace(dtype=dtypes.int64)

    def stage(name: str, run: int, is_last: bool, *operands: TensorMeta) -> Kernel:
        metas = [result if is_last else order, keys, *operands]
        steps = [loops.steps(each) for each in metas]
        along = [*(each[dim] for each in steps), 0][:4]
        body = Body(
            "reductions/sorting", name, [x.dtype.name], loops.words(length, run, descending, *along)
        )
        columns = [*(without(each, [dim]) for each in steps), coordinate(x.ndim, dim)]
        # Threads follow the keys, along the row too.
        columns.append(loops.steps(keys))
        return Elements(body, x.shape, metas, columns, leader=len(columns) - 1, results=2).kernel()

    runs = [FIRST_RUN << n for n in range((max(length - 1, 0) // FIRST_RUN).bit_length())]
    stages = [stage("Rank", FIRST_RUN, not runs, x)]
    stages += [stage("Merge", run, run == runs[-1], keys, order) for run in runs]
    new_keys, new_order = scratch(keys), scratch(order)

    def kernel(result: Tensor, x: Tensor) -> None:
        operands = [x]
        for each in stages:
            order, keys = result if each is stages[-1] else new_order(), new_keys()
            each(order, keys, *operands)
            operands = [keys, order]

    return kernel


@backend.implements(sorting._topk_indices)
def topk(result: TensorMeta, x: TensorMeta, *, k: int, dim: int, descending: bool) -> Kernel | None:
    length = x.shape[dim]
    every_dim = loops_of(result.shape, [result, x])
    rows = loops.merge(reversed(every_dim[:dim] + every_dim[dim + 1 :]), 2)
    # Short rows would leave most of a block idle.
    if k > MOST_KEPT or length <= FIRST_RUN or max(length, loops.count(rows)) >= 2**31:
        return None
    capacity = loops.capacity(rows)
    definitions = {"ELEMENT": x.dtype.name, "MOST_KEPT": MOST_KEPT, "MAX_LOOPS": capacity}
    return Launcher(
        instantiate("reductions/topk.cu", "topk", definitions),
        (loops.count(rows),),
        (BLOCK_THREADS,),
        [result, x],
        constants=loops.words(length, k, descending, *every_dim[dim].strides)
        + loops.pack(rows, capacity),
    )


@backend.implements(searching._bisect)
def bisect(
    result: TensorMeta, rows: TensorMeta, values: TensorMeta, *, right: bool
) -> Kernel | None:
    if any_complex(rows, values):
        return None
    *leading, step = loops.steps(rows)
    metas = [result, rows, values]
    types = [each.dtype.name for each in metas]
    body = Body("reductions/sorting", "Bisect", types, loops.words(rows.shape[-1], step, right))
    columns = [
        loops.steps(result),
        (*leading, *[0] * (values.ndim - len(leading))),
        loops.steps(values),
    ]
    return Elements(body, values.shape, metas, columns).kernel()


@backend.implements(searching._isin)
def isin(result: TensorMeta, x: TensorMeta, tests: TensorMeta, *, invert: bool) -> Kernel:
    packed = dense(tests.shape, tests.dtype, result.device)
    row = packed.restrided((tests.numel,), (1,))
    order = row.replace(dtype=dtypes.int64)
    pack, sort = copier(packed, tests), argsort(order, row, dim=0, descending=False)
    body = Body(
        "reductions/sorting",
        "IsIn",
        [x.dtype.name, tests.dtype.name],
        loops.words(tests.numel, invert),
    )
    columns = [loops.steps(result), loops.steps(x), *[(0,) * x.ndim] * 2]
    search = Elements(body, x.shape, [result, x, row, order], columns).kernel()
    new_row, new_order = scratch(packed), scratch(order)

    def kernel(result: Tensor, x: Tensor, tests: Tensor) -> None:
        row, order = new_row(), new_order()
        pack(row, tests)
        sort(order, row)
        search(result, x, row, order)

    return kernel


@backend.implements(distributions._running_sum)
def running_sum(result: TensorMeta, x: TensorMeta) -> Kernel:
    (*results, result_step), (*xs, x_step) = loops.steps(result), loops.steps(x)
    body = Body(
        "reductions/sorting",
        "RunningSum",
        [x.dtype.name],
        loops.words(x.shape[-1], result_step, x_step),
    )
    return Elements(body, x.shape[:-1], [result, x], [tuple(results), tuple(xs)]).kernel()


@backend.implements(searching._lexical_order)
def lexical_order(result: TensorMeta, rows: TensorMeta) -> Kernel | None:
    if any_complex(rows) or not result.is_contiguous:
        return None
    length, width = rows.shape
    if width == 1:
        return argsort(result, rows, dim=0, descending=False)

    def stage(run: int) -> Kernel:
        body = Body(
            "reductions/sorting",
            "MergeRows",
            [rows.dtype.name],
            loops.words(length, run, width, *loops.steps(rows)),
        )
        return Elements(body, (length,), [result, rows, result], [(0,), (0,), (0,), (1,)]).kernel()

    stages = [stage(1 << n) for n in range(max((length - 1).bit_length(), 1))]
    new_order = scratch(result)

    def kernel(result: Tensor, rows: Tensor) -> None:
        order = new_order()
        for each in stages:
            order, before = result if each is stages[-1] else new_order(), order
            each(order, rows, before)

    return kernel
