"""Layouts as nested loops, which is how kernels walk them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from refflow.core.layout import Layout, Shape


class Loop(NamedTuple):
    """One dim of several arrays."""

    size: int
    strides: Shape  # for each array, in bytes

    def over_tiles(self, tile: int) -> Loop:
        """The loop that takes `tile` elements at a step."""
        return Loop(-(-self.size // tile), tuple(stride * tile for stride in self.strides))


def loops_of(shape: Shape, layouts: Sequence[Layout]) -> list[Loop]:
    """A loop for each dim of `shape`, to which the layouts broadcast."""
    return [
        Loop(size, tuple(_stride(layout, dim - len(shape)) for layout in layouts))
        for dim, size in enumerate(shape)
    ]


def _stride(layout: Layout, negative_dim: int) -> int:
    if negative_dim < -layout.ndim or layout.shape[negative_dim] == 1:
        return 0
    return layout.strides[negative_dim] * layout.dtype.itemsize


def continues(inner: Loop, outer: Loop) -> bool:
    """Whether a step of `outer` lands where `inner` would have gone next, in every array."""
    return outer.strides == tuple(inner.size * stride for stride in inner.strides)


def fewest(loops: Iterable[Loop]) -> list[Loop]:
    """The fewest loops that visit the same elements in the same order, innermost first."""
    merged: list[Loop] = []
    for loop in loops:
        if merged and continues(merged[-1], loop):
            merged[-1] = Loop(merged[-1].size * loop.size, merged[-1].strides)
        elif loop.size != 1:
            merged.append(loop)
    return merged
