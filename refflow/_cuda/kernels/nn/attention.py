"""Fused attention and its gradients, as the passes of `cuda_src/nn/attention.cu`."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.loop_nests import Loop, coalesce_dims, loops_of
from refflow._cuda.runtime.launch import launcher, scratch
from refflow._cuda.runtime.source import Source, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops.nn.attention import _attention, _attention_backward

THREADS, OWN, BATCH_DIMS, ROLES = 128, 64, 4, 7  # These match the kernel.
PASSES = FORWARD, STATISTICS, OF_QUERIES, OF_KEYS = "FORWARD", "STATISTICS", "OF_QUERIES", "OF_KEYS"
WIDTHS = (32, 64, 128)  # Wider results take several blocks, each of which recomputes the scores.
_MASK_TYPES = {dtypes.bool: 1, dtypes.float32: 2}  # Code 3 is the operands' type.


def source(name: str, element: str, width: int) -> Source:
    definitions = {"ELEMENT": element, "PASS": name, "WIDTH": width, "MAX_LOOPS": 1}
    return instantiate("nn/attention.cu", f"attention_{name.lower()}", definitions)


class _Passes:
    """Launches that share their operands. The query is passed for an absent one, and never read."""

    def __init__(
        self, operands: Sequence[TensorMeta], mask: TensorMeta | None, scale: float, is_causal: bool
    ) -> None:
        self.query, self.key, self.value, self.grad = operands
        self.operands = (*operands, mask or self.query)
        mask_type = _MASK_TYPES.get(mask.dtype, 3) if mask else 0
        lengths = self.query.shape[-2], self.key.shape[-2]
        widths = self.key.shape[-1], self.value.shape[-1]
        self.head = struct.pack("d6q", scale, is_causal, mask_type, *lengths, *widths)

    def is_supported(self, *results: TensorMeta) -> bool:
        """Returns whether the kernel supports the call. If not, the formula runs as ops."""
        metas = (*self.operands, *results)
        return all(each.numel for each in metas) and len(_batch(metas)) <= BATCH_DIMS

    def launch(
        self, name: str, results: Sequence[TensorMeta], statistics: TensorMeta | None = None
    ) -> Kernel:
        metas = (*self.operands, results[0], results[-1])
        batch = _batch(metas)
        batch += [Loop(1, (0,) * ROLES)] * (BATCH_DIMS - len(batch))
        words = [each.size for each in batch]
        for role, meta in enumerate(metas):
            matrix = loops_of(_at_least_2d(meta).shape, [_at_least_2d(meta)])[-2:]
            strides = [each.strides[role] for each in batch] + [each.strides[0] for each in matrix]
            words += [stride // meta.dtype.itemsize for stride in strides]

        columns = max(result.shape[-1] for result in results)
        widths = WIDTHS[:1] if self.query.dtype is dtypes.float64 else WIDTHS
        width = next((each for each in widths if each >= columns), widths[-1])
        tiles = results[0].size[:-2].numel() * pieces(results[0].shape[-2], OWN)
        return launcher(
            source(name, self.query.dtype.name, width),
            (tiles, pieces(columns, width)),
            (THREADS,),
            (*results, *self.operands, statistics or self.query),
            results=len(results),
            constants=self.head + struct.pack(f"{len(words)}q", *words),
        )


def _at_least_2d(meta: TensorMeta) -> TensorMeta:
    missing = max(2 - meta.ndim, 0)
    return meta.restrided((1,) * missing + meta.shape, (0,) * missing + meta.strides)


def _batch(metas: Sequence[TensorMeta]) -> list[Loop]:
    """Returns the loops over the batch, in row-major order. The last tensor has every batch dim."""
    stacks = [each.restrided(each.shape[:-2], each.strides[:-2]) for each in metas]
    return coalesce_dims(reversed(loops_of(stacks[-1].shape, stacks)))


@backend.implements(_attention)
def attention(
    result: TensorMeta,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    mask: TensorMeta | None,
    *,
    scale: float,
    is_causal: bool,
    like_query: bool,
) -> Kernel | None:
    passes = _Passes((query, key, value, query), mask, scale, is_causal)
    if not passes.is_supported(result):
        return None
    launch = passes.launch(FORWARD, [result])

    def kernel(y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> None:
        launch(y, q, k, v, q, q if mask is None else mask, q)

    return kernel


@backend.implements(_attention_backward)
def attention_backward(
    of_query: TensorMeta,
    of_key: TensorMeta,
    of_value: TensorMeta,
    grad: TensorMeta,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    mask: TensorMeta | None,
    *,
    scale: float,
    is_causal: bool,
) -> Kernel | None:
    passes = _Passes((query, key, value, grad), mask, scale, is_causal)
    if not passes.is_supported(of_query, of_key, of_value):
        return None
    statistics = dense((*grad.shape[:-1], 3), dtypes.accumulator(grad.dtype), grad.device)
    new_statistics, gather = scratch(statistics), passes.launch(STATISTICS, [statistics])
    for_queries = passes.launch(OF_QUERIES, [of_query], statistics)
    for_keys = passes.launch(OF_KEYS, [of_key, of_value], statistics)

    def kernel(*tensors: Tensor) -> None:
        dq, dk, dv, grad, q, k, v, *mask = tensors
        operands, found = (q, k, v, grad, mask[0] if mask else q), new_statistics()
        gather(found, *operands, q)
        for_queries(dq, *operands, found)
        for_keys(dk, dv, *operands, found)

    return kernel
