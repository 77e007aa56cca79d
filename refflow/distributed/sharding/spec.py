"""Describes which part of a global tensor each rank holds."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.distributed import job
from refflow.distributed.chunks import chunk_bounds
from refflow.distributed.groups import ProcessGroup, internal_group
from refflow.distributed.job import get_rank
from refflow.transforms.signatures import (
    BROADCAST as BROADCAST,
    BROADCAST_PARTIAL_GRAD as BROADCAST_PARTIAL_GRAD,
    PARTIAL_SUM as PARTIAL_SUM,
    AxisSbp as AxisSbp,
)

NdSbp = tuple[AxisSbp, ...]
"""One sbp for each axis of a mesh."""

_SBP_OF_GRADIENT: dict[AxisSbp, AxisSbp] = {
    PARTIAL_SUM: BROADCAST_PARTIAL_GRAD,
    BROADCAST_PARTIAL_GRAD: PARTIAL_SUM,
}

Box = tuple[tuple[int, int], ...]
"""A region of a tensor, as a start and a stop for each dim."""


class Mesh(NamedTuple):
    """A grid of ranks, which are listed in row-major order."""

    ranks: tuple[int, ...]
    shape: Shape

    @staticmethod
    def one_dimensional(ranks: Sequence[int]) -> Mesh:
        return Mesh(tuple(ranks), (len(ranks),))

    @staticmethod
    def world() -> Mesh:
        return Mesh.one_dimensional(range(job.get_world_size()))

    @property
    def has_this_rank(self) -> bool:
        return get_rank() in self.ranks

    def coordinates(self, rank: int) -> Shape:
        return _coordinates_by_rank(self)[rank]

    def ranks_along(self, axes: Collection[int], through: Shape) -> list[int]:
        """Returns the ranks whose coordinates differ from `through` only on these axes."""
        fixed = [axis for axis in range(len(self.shape)) if axis not in axes]
        grid = _coordinates_by_rank(self).items()
        return [rank for rank, at in grid if all(at[axis] == through[axis] for axis in fixed)]

    def group(self, axes: Collection[int]) -> ProcessGroup:
        """Returns the process group of this rank and its neighbours along these axes."""
        return internal_group(self.ranks_along(axes, self.coordinates(get_rank())))


@lru_cache(maxsize=1 << 8)
def _coordinates_by_rank(mesh: Mesh) -> dict[int, Shape]:
    return dict(zip(mesh.ranks, itertools.product(*map(range, mesh.shape)), strict=True))


class ShardingSpec(NamedTuple):
    """Describes a logical tensor and how it is distributed over a mesh."""

    mesh: Mesh
    nd_sbp: NdSbp
    meta: TensorMeta  # The layout that the tensor would have in a single process.

    @staticmethod
    def broadcast(mesh: Mesh, meta: TensorMeta) -> ShardingSpec:
        return ShardingSpec(mesh, (BROADCAST,) * len(mesh.shape), meta)

    @property
    def grad_spec(self) -> ShardingSpec:
        """The spec of this tensor's gradient inside the backward pass."""
        return self._replace(nd_sbp=tuple(_SBP_OF_GRADIENT.get(sbp, sbp) for sbp in self.nd_sbp))

    @property
    def without_partial(self) -> ShardingSpec:
        """This spec with broadcast in place of partial sum. A program sees `.grad` in this form."""
        return self._replace(
            nd_sbp=tuple(BROADCAST if sbp == PARTIAL_SUM else sbp for sbp in self.nd_sbp)
        )

    def box(self, rank: int) -> Box:
        """Returns the region of the logical tensor that a rank holds.

        If two axes split the same dim, the later axis divides the chunks of the earlier one.
        """
        box = [(0, size) for size in self.meta.shape]
        positions = zip(self.nd_sbp, self.mesh.shape, self.mesh.coordinates(rank), strict=True)
        for sbp, parts, index in positions:
            if isinstance(sbp, int):
                first, last = box[sbp]
                start, stop = chunk_bounds(last - first, parts, index)
                box[sbp] = first + start, first + stop
        return tuple(box)

    def shard_shape(self, rank: int) -> Shape:
        if rank not in self.mesh.ranks:
            return (0,)
        return tuple(stop - start for start, stop in self.box(rank))

    def local_meta(self) -> TensorMeta:
        """Returns a dense layout for this rank's shard, with the logical tensor's stride order."""
        return _local_meta(self, get_rank())


@lru_cache(maxsize=1 << 12)
def _local_meta(spec: ShardingSpec, rank: int) -> TensorMeta:
    full = spec.meta
    order = full.memory_order if rank in spec.mesh.ranks and not full.is_expanded else None
    return dense(spec.shard_shape(rank), full.dtype, full.device, order)


class Shard(NamedTuple):
    """This rank's part of a global tensor. On a rank outside the mesh it is an empty vector."""

    local: Tensor
    spec: ShardingSpec
    origin: Origin | None = None  # Is set if the tensor is a view of a redistributed copy.


class Origin:
    """Links a redistributed copy to its source, so that views of the copy can follow the source."""

    def __init__(self, source: Shard, copy: Shard) -> None:
        self._shards = source, copy
        self._aliases = source.local._alias(), copy.local._alias()
        self.mark_current()

    def mark_current(self) -> None:
        """Notes that the copy now has the same values as the source."""
        alias = self._aliases[0]
        self._seen = alias._storage.writes, alias._version

    def changes(self) -> tuple[bool, bool]:
        """Returns whether the source's values may have changed, and whether its version has."""
        storage, (writes, version) = self._aliases[0]._storage, self._seen
        return storage.writes != writes or storage.loans > 0, self._aliases[0]._version != version

    def shards(self) -> tuple[Shard, Shard]:
        """Returns the source and the copy."""
        source, copy = map(_as_it_was, self._shards, self._aliases)
        return source, copy


def _as_it_was(shard: Shard, alias: Tensor) -> Shard:
    """Returns the shard as `alias` remembers it, in case `t_` or `.data =` has changed it since."""
    x, meta = shard.local, alias._desc
    if x._storage is not alias._storage:
        return shard._replace(local=alias)
    if (x._offset, x._desc) == (alias._offset, meta):
        return shard
    return shard._replace(local=x.as_strided(meta.shape, meta.strides, alias.storage_offset()))
