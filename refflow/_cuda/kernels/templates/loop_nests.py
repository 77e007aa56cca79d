"""Describes tensors as nested loops, which is how kernels walk them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from refflow.core.tensor.metadata import Shape, TensorMeta


class Loop(NamedTuple):
    """One dim of several arrays."""

    size: int
    strides: Shape  # One for each array, in bytes.

    def over_tiles(self, tile: int) -> Loop:
        """Returns the loop that takes `tile` elements at a step."""
        return Loop(-(-self.size // tile), tuple(stride * tile for stride in self.strides))


def loops_of(shape: Shape, metas: Sequence[TensorMeta]) -> list[Loop]:
    """Returns a loop for each dim of `shape`, to which the tensors broadcast."""
    return [
        Loop(size, tuple(_stride(meta, dim - len(shape)) for meta in metas))
        for dim, size in enumerate(shape)
    ]


def _stride(meta: TensorMeta, negative_dim: int) -> int:
    if negative_dim < -meta.ndim or meta.shape[negative_dim] == 1:
        return 0
    return meta.strides[negative_dim] * meta.dtype.itemsize


def continues(inner: Loop, outer: Loop) -> bool:
    """Returns whether a step of `outer` lands where `inner` would have gone next, in
    every array.
    """
    return outer.strides == tuple(inner.size * stride for stride in inner.strides)


def coalesce_dims(loops: Iterable[Loop]) -> list[Loop]:
    """Merges loops wherever that visits the same elements in the same order, innermost first."""
    merged: list[Loop] = []
    for loop in loops:
        if merged and continues(merged[-1], loop):
            merged[-1] = Loop(merged[-1].size * loop.size, merged[-1].strides)
        elif loop.size != 1:
            merged.append(loop)
    return merged
