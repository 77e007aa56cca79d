"""Computes the CRC-32 of a large buffer from pieces, which several threads can check at once."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from functools import cache

PIECE = 1 << 20  # A piece of this many bytes is checked while it is still in the cache.
_POLYNOMIAL = 0xEDB88320
_ONE = 0x80000000  # The bits are reflected, so this is the polynomial x⁰.


def pieces(nbytes: int) -> list[tuple[int, int]]:
    """Returns the start and the end of each piece. Only the first can be short."""
    return [(max(end - PIECE, 0), end) for end in range(nbytes, 0, -PIECE)][::-1]


@cache
def _shift() -> int:
    """Returns the polynomial by which a checksum is multiplied when another piece follows."""
    zeros = bytes(PIECE)
    return zlib.crc32(zeros, _ONE) ^ zlib.crc32(zeros)


def _product(a: int, b: int) -> int:
    result = 0
    for power in range(32):
        if a & (_ONE >> power):
            result ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return result


def combined(checksums: Iterable[int]) -> int:
    """Returns the checksum of the whole buffer, given those of its `pieces`."""
    whole = 0
    for each in checksums:
        whole = (whole and _product(whole, _shift())) ^ each
    return whole
