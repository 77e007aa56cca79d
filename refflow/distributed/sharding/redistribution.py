"""Converts a global tensor from one sharding spec to another, which OneFlow calls boxing."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from refflow.autograd.function import Function
from refflow.core.dispatch.primitive import copy, uninitialised
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.distributed.groups import internal_group
from refflow.distributed.job import get_rank
from refflow.distributed.sharding.spec import (
    BROADCAST,
    BROADCAST_PARTIAL_GRAD,
    PARTIAL_SUM,
    AxisSbp,
    Box,
    Mesh,
    Origin,
    Shard,
    ShardingSpec,
)
from refflow.distributed.transfers import ReduceOp, Transfer, transfer
from refflow.ops.creation.factories import full_like

_NAME = "to_global"


def redistribute(x: Tensor, source: ShardingSpec, target: ShardingSpec) -> Tensor:
    """Returns this rank's shard under `target`, with a gradient.

    It is `x` itself if neither the values nor the gradient need any communication.
    """
    if source.mesh == target.mesh:
        is_recorded = x.requires_grad and is_grad_enabled()
        if source.nd_sbp == target.nd_sbp or _has_same_shards(source, target, is_recorded):
            return x
    moved: Tensor = _Redistribute.apply(x, source, target)
    return moved


def _has_same_shards(
    source: ShardingSpec, target: ShardingSpec, in_gradients_too: bool = False
) -> bool:
    axes = zip(source.nd_sbp, target.nd_sbp, source.mesh.shape, strict=True)
    return source.mesh == target.mesh and all(
        a == b
        or size == 1
        or ({a, b} == {BROADCAST, BROADCAST_PARTIAL_GRAD} and not in_gradients_too)
        for a, b, size in axes
    )


class _Redistribute(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: ShardingSpec, target: ShardingSpec) -> Tensor:
        ctx.specs = target.grad_spec, source.grad_spec
        return x if _has_same_shards(source, target) else _redistribute_values(x, source, target)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None, None]:
        return redistribute(grads[0].to_dense(), *ctx.specs), None, None


def _redistribute_values(x: Tensor, source: ShardingSpec, target: ShardingSpec) -> Tensor:
    """Reduces partial sums and then exchanges regions.

    Along an axis that becomes partial, the first rank keeps the values and the others get zeros.
    """
    partial, wanted = (_axes(each, PARTIAL_SUM) for each in (source, target))
    kept = partial & wanted if source.mesh == target.mesh else set()
    given = x
    if partial - kept and source.mesh.has_this_rank:
        x = copy(source.local_meta(), x)
        group = source.mesh.group(partial - kept)
        transfer(_NAME, Transfer("Allreduce", ReduceOp.SUM), group, [], [x])
    if source.mesh != target.mesh or _splits(source) != _splits(target):
        x = _exchange(x, source, target)
    if target.mesh.has_this_rank and any(
        target.mesh.coordinates(get_rank())[a] for a in wanted - kept
    ):
        return additive_identity_like(x)
    return x.clone() if x is given else x


def additive_identity_like(x: Tensor) -> Tensor:
    """Returns zeros that change no sum. For floats they are -0.0, because -0.0 + 0.0 is 0.0."""
    return full_like(x, complex(-0.0, -0.0) if x.is_complex() else -0.0)


def _axes(spec: ShardingSpec, wanted: AxisSbp) -> set[int]:
    return {a for a, sbp in enumerate(spec.nd_sbp) if sbp == wanted and spec.mesh.shape[a] > 1}


def _splits(spec: ShardingSpec) -> dict[int, int]:
    return {axis: sbp for axis, sbp in enumerate(spec.nd_sbp) if isinstance(sbp, int)}


class _Route(NamedTuple):
    """One region that a rank sends to another, or copies for itself."""

    sender: int
    receiver: int
    read: tuple[slice, ...]  # Indexes the sender's shard.
    written: tuple[slice, ...]  # Indexes the receiver's shard.


@lru_cache(maxsize=1 << 12)
def _routes(source: ShardingSpec, target: ShardingSpec) -> list[_Route]:
    """Lists the messages that turn one spec into another.

    If several ranks hold the same region, a receiver gets it from the one that shares its own
    coordinates on the axes that are not split.
    """
    routes, mesh = [], source.mesh
    for receiver in target.mesh.ranks:
        wanted = target.box(receiver)
        through = mesh.coordinates(receiver if receiver in mesh.ranks else mesh.ranks[0])
        for sender in mesh.ranks_along(_splits(source), through):
            held = source.box(sender)
            overlap = tuple(
                (max(a, c), min(b, d)) for (a, b), (c, d) in zip(held, wanted, strict=True)
            )
            if all(start < stop for start, stop in overlap):
                routes.append(
                    _Route(sender, receiver, _within(overlap, held), _within(overlap, wanted))
                )
    return routes


def _within(part: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(
        slice(a - first, b - first) for (a, b), (first, _) in zip(part, outer, strict=True)
    )


def _exchange(x: Tensor, source: ShardingSpec, target: ShardingSpec) -> Tensor:
    rank, routes = get_rank(), _routes(source, target)
    result = uninitialised(target.local_meta())
    for route in routes:
        if route.sender == route.receiver == rank:
            result[route.written].copy_(x[route.read])
    routes = [route for route in routes if route.sender != route.receiver]
    if routes and rank in (involved := {*source.mesh.ranks, *target.mesh.ranks}):
        group = internal_group(involved)
        sent = {group.ranks.index(r.receiver): x[r.read] for r in routes if r.sender == rank}
        received = {
            group.ranks.index(r.sender): result[r.written] for r in routes if r.receiver == rank
        }
        how = Transfer("Exchange", receivers=tuple(sent), senders=tuple(received))
        transfer(_NAME, how, group, [*sent.values()], [*received.values()], where=x.device)
    return result


def mesh_broadcast(x: Tensor, mesh: Mesh, axes: Iterable[int] | None = None) -> None:
    """Overwrites `x` with the values of the first rank along these axes, by default along all."""
    axes = list(range(len(mesh.shape)) if axes is None else axes)
    ranks = mesh.ranks_along(axes, mesh.coordinates(get_rank()))
    if len(ranks) > 1:
        group = internal_group(ranks)
        how = Transfer("Bcast", root=group.ranks.index(ranks[0]))
        sources, targets = ([x], []) if ranks[0] == get_rank() else ([], [x])
        transfer(_NAME, how, group, sources, targets)


def empty_shard(meta: TensorMeta, operands: Iterable[Tensor] = ()) -> Tensor:
    """Returns the shard of a result for a rank outside the mesh.

    It depends on the operands in the autograd graph, so that this rank's backward pass still
    reaches the transfers of earlier pipeline stages.
    """
    result = uninitialised(meta.replace(shape=(0,), strides=(1,), conj=False, neg=False))
    for x in operands:
        if x.requires_grad and result.dtype.is_inexact:
            result = result + (x if result.is_complex() else x.real).to(result.device, result.dtype)
    return result


def redistribute_shard(shard: Shard, target: ShardingSpec) -> Shard:
    """Redistributes a shard. If that makes a copy, the result remembers its source."""
    moved = redistribute(shard.local, shard.spec, target)
    if moved._storage is shard.local._storage:
        return Shard(moved, target, shard.origin)
    return Shard(moved, target, Origin(shard, Shard(moved, target)))
