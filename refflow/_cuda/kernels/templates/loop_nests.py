"""Describes tensors as nested loops, which is how kernels walk them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from refflow.core.tensor.metadata import Shape, TensorMeta


class Loop:
    """One dim of several arrays, with its stride in each, in bytes."""

    __slots__ = ("size", "strides")

    def __init__(self, size: int, strides: Shape) -> None:
        self.size, self.strides = size, strides

    def over_tiles(self, tile: int) -> Loop:
        """Returns the loop that takes `tile` elements at a step."""
        return Loop(-(-self.size // tile), tuple([stride * tile for stride in self.strides]))


def loops_of(shape: Shape, metas: Sequence[TensorMeta]) -> list[Loop]:
    """Returns a loop for each dim of `shape`, to which the tensors broadcast."""
    found = []
    for dim in range(len(shape)):
        strides = []
        for meta in metas:
            own = dim + meta.ndim - len(shape)
            is_broadcast = own < 0 or meta.shape[own] == 1
            strides.append(0 if is_broadcast else meta.strides[own] * meta.itemsize)
        found.append(Loop(shape[dim], tuple(strides)))
    return found


def in_memory_order(metas: Sequence[TensorMeta]) -> list[Loop]:
    """Returns the fewest loops, but at least one, that follow the memory of the first tensor."""
    first = metas[0]
    every_dim = loops_of(first.shape, metas)
    merged = coalesce_dims([every_dim[dim] for dim in first.memory_order])
    return merged or [Loop(1, (0,) * len(metas))]


def continues(inner: Loop, outer: Loop) -> bool:
    """Returns whether a step of `outer` lands where `inner` would have gone next, in
    every array.
    """
    for at in range(len(inner.strides)):
        if outer.strides[at] != inner.size * inner.strides[at]:
            return False
    return True


def coalesce_dims(loops: Iterable[Loop]) -> list[Loop]:
    """Merges loops wherever that visits the same elements in the same order, innermost first."""
    merged: list[Loop] = []
    for loop in loops:
        if merged and continues(merged[-1], loop):
            merged[-1] = Loop(merged[-1].size * loop.size, merged[-1].strides)
        elif loop.size != 1:
            merged.append(loop)
    return merged
