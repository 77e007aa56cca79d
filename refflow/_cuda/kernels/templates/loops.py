"""Packs kernel arguments: nested loops as the `Walk` of `prelude.cuh`, and other fields."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

from refflow._cuda.kernels.templates.loop_nests import Loop, coalesce_dims, loops_of
from refflow.core.tensor.metadata import Shape, TensorMeta

USUAL_LOOPS = 6
LEAST_PACKED = 2048  # With fewer elements packs gain nothing, and would take longer to compile.
_LARGEST_NARROW = 2**31 - 2**24  # An index may pass the end by a grid's threads, times their lanes.


def merge(loops: Iterable[Loop], arrays: int) -> list[Loop]:
    """Merges the loops as far as possible, but leaves at least one."""
    return coalesce_dims(loops) or [Loop(1, (0,) * arrays)]


def count(loops: Iterable[Loop]) -> int:
    total = 1
    for loop in loops:
        total *= loop.size
    return total


def capacity(walk: Sequence[Loop], other: Sequence[Loop] = ()) -> int:
    """Returns `MAX_LOOPS`.

    It grows in steps, so that arguments stay small and most calls share a kernel.
    """
    return (max(len(walk), len(other)) + USUAL_LOOPS - 1) // USUAL_LOOPS * USUAL_LOOPS


def offset_type(metas: Iterable[TensorMeta]) -> str:
    """Returns `OFFSET`, which has 32 bits if those hold every offset with room to spare."""
    for meta in metas:
        if meta.nbytes > _LARGEST_NARROW or meta.numel > _LARGEST_NARROW:
            return "int64"
    return "int32"


def pack(loops: Sequence[Loop], capacity: int) -> bytes:
    fields = [count(loops), len(loops)]
    for loop in loops:
        fields += divisor(loop.size)
        fields += loop.strides
    room = 2 + capacity * (2 + len(loops[0].strides))
    return _signed_words(len(fields), room).pack(*fields)


@cache
def _signed_words(used: int, room: int) -> struct.Struct:
    return struct.Struct(f"{used}q{8 * (room - used)}x")


def words(*integers: int) -> bytes:
    """Packs integers as `int64` or `uint64` fields."""
    return struct.pack(f"{len(integers)}Q", *(each % 2**64 for each in integers))


def divisor(size: int) -> tuple[int, int]:
    """Returns the fields of a `Divisor`, as signed words."""
    return size, 0 if size < 2 else 1 - 2**63 if size == 2 else 2**64 // size + 1


def named_numbers(numbers: Mapping[str, Any]) -> tuple[str, bytes]:
    """Returns `CONSTANTS` and their values, from those attributes that are numbers.

    There is at least one, as an empty struct takes room too.
    """
    names = [name for name in numbers if isinstance(numbers[name], (int, float))]
    if not names:
        return "unused", bytes(8)
    return ", ".join(names), struct.pack(f"{len(names)}d", *[numbers[name] for name in names])


def steps(meta: TensorMeta, shape: Shape | None = None) -> Shape:
    """Returns the strides in bytes of `meta` broadcast to `shape`, with 0 for a dim of size 1."""
    every_dim = loops_of(meta.shape if shape is None else shape, [meta])
    return tuple(loop.strides[0] for loop in every_dim)


def reshaped(meta: TensorMeta, shape: Shape) -> TensorMeta:
    """Reshapes `meta` by adding or removing dims of size 1, or in any way if it is contiguous."""
    own = [(size, step) for size, step in zip(meta.shape, meta.strides, strict=True) if size != 1]
    if [size for size, _ in own] != [size for size in shape if size != 1]:
        return meta.restrided(shape, [prod(shape[dim + 1 :]) for dim in range(len(shape))])
    strides = (step for _, step in own)
    return meta.restrided(shape, [0 if size == 1 else next(strides) for size in shape])


def as_bits(meta: TensorMeta) -> str:
    """Returns a type of the same size, so that one kernel can move every dtype of that size."""
    return f"uint{8 * meta.dtype.itemsize}"
