"""Layouts as nested loops, packed as the `Walk` of `prelude.cuh`."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from refflow.core.layout import MAX_DIMS, Layout, Shape

USUAL_LOOPS = 8


class Loop(NamedTuple):
    """One dim of several arrays."""

    size: int
    strides: Shape  # for each array, in bytes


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


def merge(loops: Iterable[Loop], arrays: int) -> list[Loop]:
    """The fewest loops, but at least one, that visit the same elements in the same order.

    Both lists have the innermost loop first.
    """
    merged: list[Loop] = []
    for loop in loops:
        if merged and loop.strides == tuple(merged[-1].size * each for each in merged[-1].strides):
            merged[-1] = Loop(merged[-1].size * loop.size, merged[-1].strides)
        elif loop.size != 1:
            merged.append(loop)
    return merged or [Loop(1, (0,) * arrays)]


def count(loops: Iterable[Loop]) -> int:
    return prod(loop.size for loop in loops)


def capacity(*walks: Sequence[Loop]) -> int:
    """`MAX_LOOPS`. It has two values: arguments stay small, and nearly all calls share a kernel."""
    return USUAL_LOOPS if max(map(len, walks)) <= USUAL_LOOPS else MAX_DIMS


def pack(loops: Sequence[Loop], capacity: int) -> bytes:
    words = [word for loop in loops for word in (loop.size, *loop.strides)]
    words += [0] * (capacity * len(words) // len(loops) - len(words))
    return struct.pack(f"{2 + len(words)}q", count(loops), len(loops), *words)
