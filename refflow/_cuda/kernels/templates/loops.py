"""Packs kernel arguments: nested loops as the `Walk` of `prelude.cuh`, and other fields."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from math import prod

from refflow._cuda.kernels.templates.loop_nests import Loop, coalesce_dims, loops_of
from refflow.core.tensor.metadata import Shape, TensorMeta

USUAL_LOOPS = 6


def merge(loops: Iterable[Loop], arrays: int) -> list[Loop]:
    """Merges the loops as far as possible, but leaves at least one."""
    return coalesce_dims(loops) or [Loop(1, (0,) * arrays)]


def count(loops: Iterable[Loop]) -> int:
    return prod(loop.size for loop in loops)


def capacity(*walks: Sequence[Loop]) -> int:
    """Returns `MAX_LOOPS`.

    It grows in steps, so that arguments stay small and most calls share a kernel.
    """
    return -(-max(map(len, walks)) // USUAL_LOOPS) * USUAL_LOOPS


def pack(loops: Sequence[Loop], capacity: int) -> bytes:
    packed = [words(*divisor(loop.size), *loop.strides) for loop in loops]
    return words(count(loops), len(loops)) + b"".join(packed).ljust(
        capacity * len(packed[0]), b"\0"
    )


def words(*integers: int) -> bytes:
    """Packs integers as `int64` or `uint64` fields."""
    return struct.pack(f"{len(integers)}Q", *(each % 2**64 for each in integers))


def divisor(size: int) -> tuple[int, int]:
    """Returns the fields of a `Divisor`."""
    return size, 2**64 // size + 1 if size > 1 else 0


def named_numbers(numbers: Mapping[str, float]) -> tuple[str, bytes]:
    """Returns `CONSTANTS` and their values.

    There is at least one, as an empty struct takes room too.
    """
    numbers = numbers or {"unused": 0}
    return ", ".join(numbers), struct.pack(f"{len(numbers)}d", *numbers.values())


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
