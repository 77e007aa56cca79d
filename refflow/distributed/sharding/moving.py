"""Giving a global tensor another spread, with gradients, and writing to one."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from refflow.autograd import enable_grad, set_grad_enabled
from refflow.autograd.function import Function
from refflow.core.capturing import listener, refuse
from refflow.core.devices import CPU
from refflow.core.layout import Layout
from refflow.core.modes import is_grad_enabled
from refflow.core.primitive import copy, uninitialised
from refflow.core.tensor import Tensor
from refflow.distributed.groups import internal_group
from refflow.distributed.sharding.spreads import (
    PARTIAL,
    SHARED,
    WHOLE,
    Box,
    Mesh,
    Origin,
    Piece,
    Spread,
    Way,
    own_rank,
)
from refflow.distributed.transfers import ReduceOp, Transfer, transfer
from refflow.ops.creation import full_like
from refflow.ops.from_data import tensor

_NAME = "to_global"


def move(x: Tensor, source: Spread, target: Spread) -> Tensor:
    """The piece under `target`. It is `x` itself if neither values nor gradients need to change."""
    if source.mesh == target.mesh:
        is_recorded = x.requires_grad and is_grad_enabled()
        if source.ways == target.ways or _is_alike(source, target, is_recorded):
            return x
    moved: Tensor = _Move.apply(x, source, target)
    return moved


def _is_alike(source: Spread, target: Spread, in_gradients_too: bool = False) -> bool:
    axes = zip(source.ways, target.ways, source.mesh.shape, strict=True)
    return source.mesh == target.mesh and all(
        a == b or size == 1 or ({a, b} == {WHOLE, SHARED} and not in_gradients_too)
        for a, b, size in axes
    )


class _Move(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Spread, target: Spread) -> Tensor:
        ctx.spreads = target.dual, source.dual
        return x if _is_alike(source, target) else _moved(x, source, target)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None, None]:
        return move(grads[0].to_dense(), *ctx.spreads), None, None


def _moved(x: Tensor, source: Spread, target: Spread) -> Tensor:
    """Sums what is partial, exchanges boxes, and leaves what is to be partial on one rank."""
    partial, wanted = (_axes(each, PARTIAL) for each in (source, target))
    kept = partial & wanted if source.mesh == target.mesh else set()
    given = x
    if partial - kept and source.mesh.is_here:
        x = copy(source.piece_layout(), x)
        group = source.mesh.group(partial - kept)
        transfer(_NAME, Transfer("Allreduce", ReduceOp.SUM), group, [], [x])
    if source.mesh != target.mesh or _splits(source) != _splits(target):
        x = _exchanged(x, source, target)
    if target.mesh.is_here and any(target.mesh.coordinates(own_rank())[a] for a in wanted - kept):
        return nothing_like(x)
    return x.clone() if x is given else x


def nothing_like(x: Tensor) -> Tensor:
    """What changes no sum. For floats that is -0.0, since adding 0.0 changes -0.0."""
    return full_like(x, complex(-0.0, -0.0) if x.is_complex() else -0.0)


def _axes(spread: Spread, wanted: Way) -> set[int]:
    return {a for a, way in enumerate(spread.ways) if way == wanted and spread.mesh.shape[a] > 1}


def _splits(spread: Spread) -> dict[int, int]:
    return {axis: way for axis, way in enumerate(spread.ways) if isinstance(way, int)}


class _Route(NamedTuple):
    sender: int
    receiver: int
    read: tuple[slice, ...]  # of the sender's piece
    written: tuple[slice, ...]  # of the receiver's


@lru_cache(maxsize=1 << 12)
def _routes(source: Spread, target: Spread) -> list[_Route]:
    """Of the ranks with equal boxes, a receiver takes from the one that is in line with itself."""
    routes, mesh = [], source.mesh
    for receiver in target.mesh.ranks:
        wanted = target.box(receiver)
        through = mesh.coordinates(receiver if receiver in mesh.ranks else mesh.ranks[0])
        for sender in mesh.along(_splits(source), through):
            held = source.box(sender)
            both = tuple(
                (max(a, c), min(b, d)) for (a, b), (c, d) in zip(held, wanted, strict=True)
            )
            if all(start < stop for start, stop in both):
                routes.append(_Route(sender, receiver, _within(both, held), _within(both, wanted)))
    return routes


def _within(part: Box, whole: Box) -> tuple[slice, ...]:
    return tuple(
        slice(a - first, b - first) for (a, b), (first, _) in zip(part, whole, strict=True)
    )


def _exchanged(x: Tensor, source: Spread, target: Spread) -> Tensor:
    rank, routes = own_rank(), _routes(source, target)
    result = uninitialised(target.piece_layout())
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
        how = Transfer("Exchange", to=tuple(sent), of=tuple(received))
        transfer(_NAME, how, group, [*sent.values()], [*received.values()], where=x.device)
    return result


def agree(x: Tensor, mesh: Mesh, axes: Iterable[int] | None = None) -> None:
    """Overwrites `x` with that of the first rank along these axes, by default along all."""
    axes = list(range(len(mesh.shape)) if axes is None else axes)
    ranks = mesh.along(axes, mesh.coordinates(own_rank()))
    if len(ranks) > 1:
        group = internal_group(ranks)
        how = Transfer("Bcast", root=group.ranks.index(ranks[0]))
        sources, targets = ([x], []) if ranks[0] == own_rank() else ([], [x])
        transfer(_NAME, how, group, sources, targets)


def absent(layout: Layout, operands: Iterable[Tensor] = ()) -> Tensor:
    """The piece of a result on a rank that has no part in computing it.

    It hangs on the operands' pieces, so that `backward` finds the transfers of earlier stages.
    """
    result = uninitialised(layout.but(shape=(0,), strides=(1,), conj=False, neg=False))
    for x in operands:
        if x.requires_grad and result.dtype.is_inexact:
            result = result + (x if result.is_complex() else x.real).to(result.device, result.dtype)
    return result


def rearranged(piece: Piece, target: Spread) -> Piece:
    """A piece under another spread, from which `write` finds its way back."""
    moved = move(piece.local, piece.spread, target)
    if moved._storage is piece.local._storage:
        return Piece(moved, target, piece.origin)
    return Piece(moved, target, Origin(piece, Piece(moved, target)))


def catch_up(piece: Piece) -> None:
    """Makes a view of a rearranged copy show all that has been written to the copy's source.

    All ranks must call it. They decide together, since one alone may have written to its piece.
    """
    if not (origin := piece.origin):
        return
    with enable_grad():  # a look at the values under `no_grad` must not cut the view's history
        source, copied = origin.pieces()
        catch_up(source)
        if (capture := listener()) and capture is origin.capture and not any(origin.changes()):
            return
        refuse("uses a view of a gathered global tensor that may have changed since")
        changes = tensor(origin.changes(), device=CPU)
        if len(everyone := Mesh.world().ranks) > 1:
            transfer(
                _NAME, Transfer("Allreduce", ReduceOp.MAX), internal_group(everyone), [], [changes]
            )
        has_new_values, has_new_version = changes.tolist()
        if has_new_values or has_new_version:
            latest = move(source.local, source.spread, copied.spread)
            copied.local.data.copy_(latest.detach())
            if has_new_version:
                copied.local._attach(latest._current_edge())
                copied.local._counter.version += 1
            origin.mark_current()


def prepare_write(piece: Piece) -> None:
    """The whole copy will be written back, so the rest of it must be current."""
    if piece.origin:
        refuse("writes through a view of a gathered global tensor")
        catch_up(piece)


def write(target: Piece, value: Piece) -> None:
    target.local.copy_(move(value.local, value.spread, target.spread))
    write_back(target)


def write_back(piece: Piece) -> None:
    if piece.origin:
        with set_grad_enabled(is_grad_enabled() and piece.local.requires_grad):
            write(*piece.origin.pieces())
        piece.origin.mark_current()
