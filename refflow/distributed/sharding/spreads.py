"""Which part of a global tensor lies on which rank."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from refflow.core.capturing import listener
from refflow.core.layout import Layout, Shape, dense
from refflow.core.tensor import Tensor
from refflow.distributed import job
from refflow.distributed.groups import ProcessGroup, internal_group
from refflow.distributed.pieces import bounds

Way = int | str
"""How a tensor lies along one axis of a mesh: the dim that is split, or one of these three."""

WHOLE, PARTIAL = "broadcast", "partial_sum"
SHARED = "shared"
"""Whole, but each rank does a different part of the work with it, so its gradient is partial."""

_OF_GRADIENT: dict[Way, Way] = {PARTIAL: SHARED, SHARED: PARTIAL}

Box = tuple[tuple[int, int], ...]
"""A start and a stop for each dim."""


def own_rank() -> int:
    return job.place()[0]


class Mesh(NamedTuple):
    """Ranks in a grid, listed row by row."""

    ranks: tuple[int, ...]
    shape: Shape

    @staticmethod
    def line(ranks: Sequence[int]) -> Mesh:
        return Mesh(tuple(ranks), (len(ranks),))

    @staticmethod
    def world() -> Mesh:
        return Mesh.line(range(job.place()[1]))

    @property
    def is_here(self) -> bool:
        return own_rank() in self.ranks

    def coordinates(self, rank: int) -> Shape:
        return tuple(map(int, np.unravel_index(self.ranks.index(rank), self.shape)))

    def along(self, axes: Collection[int], through: Shape) -> list[int]:
        """The ranks whose coordinates differ from `through` on these axes alone."""
        choices = [range(n) if a in axes else [through[a]] for a, n in enumerate(self.shape)]
        places = (np.ravel_multi_index(each, self.shape) for each in itertools.product(*choices))
        return [self.ranks[place] for place in places]

    def group(self, axes: Collection[int]) -> ProcessGroup:
        """This rank, and those beside it along these axes."""
        return internal_group(self.along(axes, self.coordinates(own_rank())))


class Spread(NamedTuple):
    mesh: Mesh
    ways: tuple[Way, ...]  # one for each axis of the mesh
    layout: Layout  # that the tensor would have in one process

    @staticmethod
    def whole(mesh: Mesh, layout: Layout) -> Spread:
        return Spread(mesh, (WHOLE,) * len(mesh.shape), layout)

    @property
    def dual(self) -> Spread:
        """That of the gradients which autograd passes between pieces."""
        return self._replace(ways=tuple(_OF_GRADIENT.get(way, way) for way in self.ways))

    @property
    def summed(self) -> Spread:
        """The same, but with nothing partial. A program sees its gradient so."""
        return self._replace(ways=tuple(WHOLE if way == PARTIAL else way for way in self.ways))

    def box(self, rank: int) -> Box:
        """Two axes may split one dim: the later then divides the parts of the earlier."""
        box = [(0, size) for size in self.layout.shape]
        places = zip(self.ways, self.mesh.shape, self.mesh.coordinates(rank), strict=True)
        for way, parts, index in places:
            if isinstance(way, int):
                first, last = box[way]
                start, stop = bounds(last - first, parts, index)
                box[way] = first + start, first + stop
        return tuple(box)

    def piece_shape(self, rank: int) -> Shape:
        if rank not in self.mesh.ranks:
            return (0,)
        return tuple(stop - start for start, stop in self.box(rank))

    def piece_layout(self) -> Layout:
        """For a new piece on this rank: without gaps, and with its dims nested as the whole's."""
        whole = self.layout
        order = whole.memory_order if self.mesh.is_here and not whole.is_expanded else None
        return dense(self.piece_shape(own_rank()), whole.dtype, whole.device, order)


class Piece(NamedTuple):
    """This rank's part of a global tensor. Outside the mesh it is an empty vector."""

    local: Tensor
    spread: Spread
    origin: Origin | None = None  # of a view that could only be taken of a rearranged copy


class Origin:
    """Ties a rearranged copy to its source, so that its views act as views of the source."""

    def __init__(self, source: Piece, copy: Piece) -> None:
        self._pieces = source, copy
        self._memories = source.local._alias(), copy.local._alias()
        self.capture = listener()  # the one in which the copy was made
        self.mark_current()

    def mark_current(self) -> None:
        memory = self._memories[0]
        self._seen = memory._storage.writes, memory._version

    def changes(self) -> tuple[bool, bool]:
        """Whether this rank's piece of the source may have other values, and another version."""
        storage, (writes, version) = self._memories[0]._storage, self._seen
        return storage.writes != writes or storage.loans > 0, self._memories[0]._version != version

    def pieces(self) -> tuple[Piece, Piece]:
        """The source and the copy."""
        source, copy = map(_over, self._pieces, self._memories)
        return source, copy


def _over(piece: Piece, memory: Tensor) -> Piece:
    """The piece as it lay in memory, if `t_` or a new `.data` has changed its tensor since."""
    x, layout = piece.local, memory._layout
    if x._storage is not memory._storage:
        return piece._replace(local=memory)
    if (x._offset, x._layout) == (memory._offset, layout):
        return piece
    return piece._replace(local=x.as_strided(layout.shape, layout.strides, memory.storage_offset()))
