"""Kernels for `embedding_bag`: the bodies of `cuda_src/nn/embedding_bag.cuh`."""

from __future__ import annotations

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import Body, Elements, filler
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.nn import embedding_bag


@backend.implements(embedding_bag._bag_of)
def bag_of(
    result: TensorMeta,
    indices: TensorMeta,
    offsets: TensorMeta,
    *,
    rows: int,
    padding: int,
    total: int,
) -> Kernel:
    (step,), types = loops.steps(offsets), [offsets.dtype.name]
    body = Body("nn/embedding_bag", "CheckOffsets", types, loops.words(indices.numel, step))
    message = (
        f"embedding_bag: offsets must rise from 0 to at most {indices.numel}, but one is {{value}}"
    )
    check = Elements(
        body, offsets.shape, [offsets], [(step,), (1,)], results=0, failure=(RuntimeError, message)
    ).kernel()

    body = Body(
        "nn/embedding_bag", "BagOf", types, loops.words(rows, padding, total, offsets.numel, step)
    )
    message = f"embedding_bag: index {{value}} is out of range for {rows} rows"
    columns = [loops.steps(result), loops.steps(indices), (0,), (1,)]
    metas = [result, indices, offsets]
    search = Elements(body, indices.shape, metas, columns, failure=(RuntimeError, message)).kernel()

    def kernel(result: Tensor, indices: Tensor, offsets: Tensor) -> None:
        check(offsets)
        search(result, indices, offsets)

    return kernel


@backend.implements(embedding_bag._bag_argmax)
def bag_argmax(result: TensorMeta, rows: TensorMeta, bags: TensorMeta, *, total: int) -> Kernel:
    (bag_step, across), steps = loops.steps(result), loops.steps(rows)
    body = Body(
        "nn/embedding_bag",
        "BagArgmax",
        [rows.dtype.name],
        loops.words(rows.shape[0], steps[0], bag_step),
    )
    columns = [(0, across), steps, (*loops.steps(bags), 0), (1, 0)]
    contest = Elements(
        body, rows.shape, [result, rows, bags], columns, leader=1, results=0, updated=[0]
    ).kernel()
    vacate = filler(result, rows.shape[0])

    def kernel(result: Tensor, rows: Tensor, bags: Tensor) -> None:
        vacate(result)
        contest(result, rows, bags)

    return kernel
