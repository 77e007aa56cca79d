"""Reads and writes single numbers in memory with `struct`, which is ten times faster than NumPy."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from refflow.core.tensor import dtypes

CODES = {
    dtypes.bool: "?",
    dtypes.uint8: "B",
    dtypes.int32: "i",
    dtypes.int64: "q",
    dtypes.float32: "f",
    dtypes.float64: "d",
}
"""The `struct` format character of each common dtype."""

READERS = {dtype: struct.Struct(code).unpack_from for dtype, code in CODES.items()}
WRITERS: dict[dtypes.dtype, Callable[..., None]] = {
    dtype: struct.Struct(code).pack_into for dtype, code in CODES.items()
}


_FLOAT, _BITS = struct.Struct("f"), struct.Struct("I")


def _write_float16(memory: Any, offset: int, number: float) -> None:
    """Rounds through float32, as PyTorch does."""
    struct.pack_into("e", memory, offset, *_FLOAT.unpack(_FLOAT.pack(number)))


def _write_bfloat16(memory: Any, offset: int, number: float) -> None:
    (bits,) = _BITS.unpack(_FLOAT.pack(number))
    struct.pack_into("H", memory, offset, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


WRITERS[dtypes.float16], WRITERS[dtypes.bfloat16] = _write_float16, _write_bfloat16
WRITERS[dtypes.complex64] = lambda data, at, z: struct.pack_into("ff", data, at, z.real, z.imag)
WRITERS[dtypes.complex128] = lambda data, at, z: struct.pack_into("dd", data, at, z.real, z.imag)
