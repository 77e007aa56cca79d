"""Runs one primitive on this rank's shards.

Most primitives need only the local layouts of their results. The few in `_OVERRIDES` need more.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Decomposition, Effect, Primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.distributed import batch_norm as sync_batch_norm
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.job import get_rank
from refflow.distributed.sharding.propagation import Strategy
from refflow.distributed.sharding.redistribution import (
    additive_identity_like,
    empty_shard,
    mesh_broadcast,
)
from refflow.distributed.sharding.spec import ShardingSpec
from refflow.ops.indexing.primitives import index_read
from refflow.ops.nn.normalization import batch_norm
from refflow.ops.pointwise.complex_numbers import view_as_complex, view_as_real
from refflow.ops.reductions import sums
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape import broadcasting, views

Results = Sequence[Tensor]


def run(call: Call, strategy: Strategy, flat: Sequence[Tensor], any_strides: bool) -> Results:
    """Returns the local results. With `any_strides`, they need not have the call's strides."""
    primitive, mesh = call.primitive, strategy.results[0].mesh
    metas = [_meta(each, any_strides) for each in strategy.results]
    operands = call.group(flat)
    if override := _OVERRIDES.get(primitive):
        found = override(strategy, metas[0], *operands, **call.attributes)
        if found is not None:
            return [found] if isinstance(found, Tensor) else found
    if isinstance(primitive, Decomposition):
        returned = primitive(*operands, **call.attributes)
        return returned if isinstance(returned, tuple) else [returned]
    results = primitive.several(metas, *operands, **call.attributes)
    for each in results if primitive.effect is Effect.RANDOM else ():
        mesh_broadcast(each, mesh)
    return results


def run_outside_mesh(call: Call, flat: Sequence[Tensor]) -> Results:
    """Returns empty results, for a rank that is not in the mesh."""
    primitive = call.primitive
    if primitive.effect is Effect.RANDOM and not flat:  # Keeps the generator in step with the mesh.
        primitive.several(call.results, **call.attributes)
    differentiable = [
        x for x, name in zip(flat, call.owners, strict=True) if primitive.rules.covers(name)
    ]
    if primitive.is_view and differentiable and flat[0].dtype is call.results[0].dtype:
        return [flat[0].view(flat[0].shape) for _ in call.results]
    return [empty_shard(meta, differentiable) for meta in call.results]


def _meta(spec: ShardingSpec, any_strides: bool) -> TensorMeta:
    shard = spec.local_meta()
    return shard if any_strides or shard.shape != spec.meta.shape else spec.meta


def _reshape(strategy: Strategy, result: TensorMeta, x: Tensor, **_: Any) -> Tensor:
    return x.reshape(result.shape)


def _expand(strategy: Strategy, result: TensorMeta, x: Tensor, **_: Any) -> Tensor:
    return x.expand(result.shape)


def _mean(strategy: Strategy, result: TensorMeta, x: Tensor, dims: Shape) -> Tensor | None:
    """Returns the local mean weighted by this shard's share of the elements, as a partial sum."""
    local, total = (
        prod(each.shape[dim] for dim in dims) for each in (x, strategy.operands[0].meta)
    )
    if local == total:
        return None
    mean = x.mean(dims, dtype=result.dtype).reshape(result.shape)
    if mean.is_complex():  # Scale each part alone, or an infinite one would make the other NaN.
        return view_as_complex(view_as_real(mean) * (local / total))
    return mean * (local / total)


def _take(
    strategy: Strategy,
    result: TensorMeta,
    x: Tensor,
    indices: list[Tensor],
    first: int,
    wraps: bool,
) -> Tensor | None:
    """Looks up the rows of a split table that this rank holds, and gives zeros for the others."""
    full, box = strategy.operands[0].meta.shape, strategy.operands[0].box(get_rank())
    after = first + len(indices)
    if x.shape[first:after] == full[first:after]:
        return None
    positions, in_range = [], []
    for index, rows, (start, stop) in zip(indices, full[first:], box[first:], strict=False):
        # Indexing a dummy of the logical size raises for indices that are out of range.
        dummy = index.new_zeros(()).expand(rows)
        index_read(contiguous_like(index, index.shape), dummy, [index], first=0, wraps=wraps)
        local = index % rows - start
        in_range.append((local >= 0) & (local < stop - start))
        positions.append(local.where(in_range[-1], 0))
    found = index_read(result, x, positions, first=first, wraps=False)
    is_local = reduce(operator.and_, in_range)[..., *[None] * (x.ndim - after)]
    return found.where(is_local, additive_identity_like(found))


def _batch_group(spec: ShardingSpec) -> ProcessGroup | None:
    """Returns the group of the ranks that hold other samples of this rank's channels, if any."""
    splits = [a for a, sbp in enumerate(spec.nd_sbp) if isinstance(sbp, int) and sbp != 1]
    return spec.mesh.group(splits) if prod(spec.mesh.shape[a] for a in splits) > 1 else None


def _batch_statistics(
    strategy: Strategy, result: TensorMeta, x: Tensor, *running: Any, momentum: float
) -> Results | None:
    if not (group := _batch_group(strategy.operands[0])):
        return None
    count, mean, var = sync_batch_norm.gather_statistics(x.detach(), group)
    if running[0] is not None:
        sync_batch_norm.update_running_stats(running[0], running[1], count, mean, var, momentum)
    return mean.to(result.dtype), var.to(result.dtype)


def _batch_norm(
    strategy: Strategy, result: TensorMeta, x: Tensor, *vectors: Any, eps: float, training: bool
) -> Tensor | None:
    if not training or not (group := _batch_group(strategy.operands[0])):
        return None
    full, (mean, var, weight, bias) = strategy.operands[0].meta, vectors
    count = x.new_full((), full.numel // full.shape[1])
    normalised: Tensor = sync_batch_norm.SyncBatchNormFunction.apply(
        x, weight, bias, count, mean, var, eps, group
    )
    return normalised


_OVERRIDES: dict[Primitive, Callable[..., Tensor | Results | None]] = {
    views._reshape: _reshape,
    broadcasting._expand: _expand,
    sums._mean: _mean,
    index_read: _take,
    batch_norm._batch_statistics: _batch_statistics,
    batch_norm._batch_norm: _batch_norm,
}
"""If an override returns None, the primitive runs as usual."""
