"""Layouts as nested loops, packed as the `Walk` of `prelude.cuh`."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from math import prod

from refflow.core.layout import MAX_DIMS
from refflow.core.loops import Loop, fewest

USUAL_LOOPS = 8


def merge(loops: Iterable[Loop], arrays: int) -> list[Loop]:
    """The fewest loops, but at least one."""
    return fewest(loops) or [Loop(1, (0,) * arrays)]


def count(loops: Iterable[Loop]) -> int:
    return prod(loop.size for loop in loops)


def capacity(*walks: Sequence[Loop]) -> int:
    """`MAX_LOOPS`. It has two values: arguments stay small, and nearly all calls share a kernel."""
    return USUAL_LOOPS if max(map(len, walks)) <= USUAL_LOOPS else MAX_DIMS


def pack(loops: Sequence[Loop], capacity: int) -> bytes:
    words = [word for loop in loops for word in (loop.size, *loop.strides)]
    words += [0] * (capacity * len(words) // len(loops) - len(words))
    return struct.pack(f"{2 + len(words)}q", count(loops), len(loops), *words)
