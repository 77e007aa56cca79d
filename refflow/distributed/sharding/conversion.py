"""`to_global`, which makes a global tensor from local shards or redistributes an existing one."""

from __future__ import annotations

from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.distributed.groups import internal_group
from refflow.distributed.objects import all_gather_objects
from refflow.distributed.sharding import placements
from refflow.distributed.sharding.placements import SbpArgument, placement as Placement
from refflow.distributed.sharding.redistribution import empty_shard, mesh_broadcast, redistribute
from refflow.distributed.sharding.spec import BROADCAST, Mesh, NdSbp, Shard, ShardingSpec
from refflow.distributed.sharding.tensor import GlobalTensor, as_local_shards, from_shard
from refflow.distributed.sharding.tensor_info import TensorInfo


def to_global(
    input: Tensor,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    *,
    grad_sbp: SbpArgument | None = None,
    check_meta: bool = True,
    copy: bool = False,
) -> Tensor:
    """Returns a global tensor. Every rank of the job must make the call.

    A local tensor becomes this rank's shard, and needs both `placement` and `sbp`. Under
    `broadcast`, the first rank's values overwrite those of the other ranks, in place unless `copy`
    is set. A global tensor keeps its values, and also its placement or sbp if that argument is left
    out.
    """
    if not isinstance(input, Tensor):
        raise TypeError(f"to_global(): input must be a tensor, not {type(input).__name__}")
    if isinstance(input, GlobalTensor):
        placement = input.placement if placement is None else placement
        sbp = input.sbp if sbp is None else sbp
    elif placement is None or sbp is None:
        raise ValueError("to_global(): a local tensor needs both a placement and an sbp")
    mesh = placements.check_placement(placement)._mesh
    if grad_sbp is not None:
        placements.parse_nd_sbp(grad_sbp, mesh, input.ndim, "grad_sbp")
    is_on_device = input.device.type == placement.type and input.is_global
    x = input if is_on_device else input.to(placements.local_device(placement.type))
    x = x.clone() if copy else x
    with as_local_shards():
        if not isinstance(x, GlobalTensor):
            return from_shard(_from_local(x, mesh, sbp, check_meta), input)
        x._refresh()
        source = x._spec
        nd_sbp = placements.parse_nd_sbp(sbp, mesh, source.meta.ndim)
        target = ShardingSpec(mesh, nd_sbp, source.meta)
        if target == source:
            return x
        if (moved := redistribute(x, source, target)) is not x:
            target = target._replace(meta=_dense_meta(source))
        return from_shard(Shard(moved, target, x._origin if moved._storage is x._storage else None))


def _dense_meta(spec: ShardingSpec) -> TensorMeta:
    return ShardingSpec.broadcast(Mesh.world(), spec.meta).local_meta()


def _from_local(x: Tensor, mesh: Mesh, sbp: SbpArgument, check_meta: bool) -> Shard:
    world, local = Mesh.world().ranks, TensorInfo.of(x)
    splits = any(isinstance(each, int) for each in placements.parse_nd_sbp(sbp, mesh, None))
    if len(world) > 1 and (check_meta or splits):
        infos = all_gather_objects("to_global", internal_group(world), local)
    else:
        infos = [local] * len(world)
    first = infos[mesh.ranks[0]]
    nd_sbp = placements.parse_nd_sbp(sbp, mesh, len(first.shape))
    shape = _global_shape(mesh, nd_sbp, [each.shape for each in infos])
    spec = ShardingSpec(mesh, nd_sbp, dense(shape, first.meta.dtype, x.device))
    for rank in mesh.ranks:
        theirs, wanted = infos[rank], spec.shard_shape(rank)
        if (theirs.shape, *theirs[2:]) != (wanted, *first[2:]):
            raise RuntimeError(
                f"to_global(): rank {rank} has {_describe(theirs)}, but its shard of shape "
                f"{shape} under {sbp} must be {_describe(first._replace(shape=wanted))}"
            )
    if not mesh.has_this_rank:
        shard = empty_shard(spec.meta, [x.reshape(-1)[:0]] * first.requires_grad)
        return Shard(shard.requires_grad_(first.requires_grad), spec)
    shard = x.contiguous()
    mesh_broadcast(shard, mesh, [axis for axis, each in enumerate(nd_sbp) if each == BROADCAST])
    return Shard(shard, spec)


def _global_shape(mesh: Mesh, nd_sbp: NdSbp, shapes: list[Shape]) -> Shape:
    def total(dim: int) -> int:
        axes = [axis for axis, each in enumerate(nd_sbp) if each == dim]
        return sum(
            sum(shapes[rank][dim : dim + 1]) for rank in mesh.ranks_along(axes, (0,) * len(nd_sbp))
        )

    return tuple(map(total, range(len(shapes[mesh.ranks[0]]))))


def _describe(x: TensorInfo) -> str:
    return f"{x.dtype} of shape {x.shape}" + " that requires grad" * x.requires_grad
