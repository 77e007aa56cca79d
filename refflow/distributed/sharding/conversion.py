"""`to_global`: from local pieces, and from one spread to another."""

from __future__ import annotations

from refflow.core.layout import Layout, Shape, dense
from refflow.core.tensor import Tensor
from refflow.distributed.groups import internal_group
from refflow.distributed.objects import from_all
from refflow.distributed.sharding import placements
from refflow.distributed.sharding.gathering import Outline
from refflow.distributed.sharding.moving import absent, agree, move
from refflow.distributed.sharding.placements import Sbp, placement as Placement
from refflow.distributed.sharding.spreads import WHOLE, Mesh, Piece, Spread, Way
from refflow.distributed.sharding.tensor import GlobalTensor, global_from, on_pieces


def to_global(
    input: Tensor,
    placement: Placement | None = None,
    sbp: Sbp | None = None,
    *,
    grad_sbp: Sbp | None = None,
    check_meta: bool = True,
    copy: bool = False,
) -> Tensor:
    """A global tensor. Every rank of the job must make the call.

    A local tensor becomes this rank's piece, and needs both `placement` and `sbp`. Under
    `broadcast`, the first rank's values overwrite the others', unless `copy`. A global tensor keeps
    its value, and whichever of the two is not given.
    """
    if not isinstance(input, Tensor):
        raise TypeError(f"to_global(): input must be a tensor, not {type(input).__name__}")
    if isinstance(input, GlobalTensor):
        placement = input.placement if placement is None else placement
        sbp = input.sbp if sbp is None else sbp
    elif placement is None or sbp is None:
        raise ValueError("to_global(): a local tensor needs both a placement and an sbp")
    mesh = placements.checked(placement)._mesh
    if grad_sbp is not None:
        placements.ways_of(grad_sbp, mesh, input.ndim, "grad_sbp")
    is_there = input.device.type == placement.type and input.is_global
    x = input if is_there else input.to(placements.own_device(placement.type))
    x = x.clone() if copy else x
    with on_pieces():
        if not isinstance(x, GlobalTensor):
            return global_from(_from_local(x, mesh, sbp, check_meta), input)
        x._catch_up()
        source = x._spread
        target = Spread(mesh, placements.ways_of(sbp, mesh, source.layout.ndim), source.layout)
        if target == source:
            return x
        if (moved := move(x, source, target)) is not x:
            target = target._replace(layout=_as_new(source))
        return global_from(
            Piece(moved, target, x._origin if moved._storage is x._storage else None)
        )


def _as_new(spread: Spread) -> Layout:
    return Spread.whole(Mesh.world(), spread.layout).piece_layout()


def _from_local(x: Tensor, mesh: Mesh, sbp: Sbp, checks: bool) -> Piece:
    everyone, own = Mesh.world().ranks, Outline.of(x)
    splits = any(isinstance(way, int) for way in placements.ways_of(sbp, mesh, None))
    if len(everyone) > 1 and (checks or splits):
        outlines = from_all("to_global", internal_group(everyone), own)
    else:
        outlines = [own] * len(everyone)
    first = outlines[mesh.ranks[0]]
    ways = placements.ways_of(sbp, mesh, len(first.shape))
    shape = _joined_shape(mesh, ways, [each.shape for each in outlines])
    spread = Spread(mesh, ways, dense(shape, first.layout.dtype, x.device))
    for rank in mesh.ranks:
        theirs, wanted = outlines[rank], spread.piece_shape(rank)
        if (theirs.shape, *theirs[2:]) != (wanted, *first[2:]):
            raise RuntimeError(
                f"to_global(): rank {rank} has {_described(theirs)}, but its piece of shape "
                f"{shape} under {sbp} must be {_described(first._replace(shape=wanted))}"
            )
    if not mesh.is_here:
        piece = absent(spread.layout, [x.reshape(-1)[:0]] * first.requires_grad)
        return Piece(piece.requires_grad_(first.requires_grad), spread)
    piece = x.contiguous()
    agree(piece, mesh, [axis for axis, way in enumerate(ways) if way == WHOLE])
    return Piece(piece, spread)


def _joined_shape(mesh: Mesh, ways: tuple[Way, ...], shapes: list[Shape]) -> Shape:
    def total(dim: int) -> int:
        axes = [axis for axis, way in enumerate(ways) if way == dim]
        return sum(sum(shapes[rank][dim : dim + 1]) for rank in mesh.along(axes, (0,) * len(ways)))

    return tuple(map(total, range(len(shapes[mesh.ranks[0]]))))


def _described(x: Outline) -> str:
    return f"{x.dtype} of shape {x.shape}" + " that requires grad" * x.requires_grad
