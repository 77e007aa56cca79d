"""Working in pieces, where a formula's terms far outnumber its inputs and outputs.

A convolution has a term for each tap of each window. Each function here is told how many `terms`
there are in all, and the `room`: how many elements the inputs and outputs have. Work that fits in
a small multiple of that stays in one piece.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape
from refflow.ops.shape.joining import cat

_MULTIPLE = 2
_FEW_TERMS = 1 << 16  # never worth cutting


def pieces(x: Tensor, count: int, terms: int, room: int) -> list[slice]:
    """Cuts a dim of `count` elements, which have equal shares of the terms, for work on `x`."""
    if x.is_meta:  # its terms take no memory, but each piece would
        return [slice(0, count)]
    return [piece for (piece,) in blocks((count,), terms, room)]


def blocks(shape: Shape, terms: int, room: int) -> list[tuple[Any, ...]]:
    """`pieces` of several dims at once, as tuples of slices in row-major order."""
    allowed = max(_MULTIPLE * room, _FEW_TERMS)
    if terms <= allowed:
        return [tuple(slice(0, n) for n in shape)]
    most = math.prod(shape) * allowed // terms
    cuts = []
    for dim, n in enumerate(shape):
        length = max(most // math.prod(shape[dim + 1 :]), 1)
        cuts.append([slice(start, min(start + length, n)) for start in range(0, n, length)])
    return list(itertools.product(*cuts))


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`cat`, without the copy of a lone part."""
    return parts[0] if len(parts) == 1 else cat(parts, dim)


def part_of(x: Tensor, dim: int, piece: slice) -> Tensor:
    """`narrow`, without the step in the graph where the piece is the whole."""
    length = piece.stop - piece.start
    return x if length == x.shape[dim] else x.narrow(dim, piece.start, length)
