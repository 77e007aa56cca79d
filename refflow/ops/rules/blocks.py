"""Splitting work into blocks, for formulas with far more terms than inputs and outputs.

A convolution, for example, has a term for each tap of each window. The functions here take the
total number of `terms`, and `room`, the number of elements in the inputs and outputs. Work that
fits in a small multiple of `room` is not split.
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
_FEW_TERMS = 1 << 16  # So few terms are never worth splitting.


def pieces(x: Tensor, count: int, terms: int, room: int) -> list[slice]:
    """Splits a dim of `count` elements, which share the terms equally, for work on `x`."""
    if x.is_meta:  # On the meta device the terms take no memory, but each piece would.
        return [slice(0, count)]
    return [piece for (piece,) in blocks((count,), terms, room)]


def few_pieces(x: Tensor, count: int, terms: int) -> list[slice]:
    """Like `pieces`, for a formula whose temporaries are many times as large as its `terms`."""
    return pieces(x, count, terms, room=max(terms // 32, _FEW_TERMS))


def blocks(shape: Shape, terms: int, room: int) -> list[tuple[Any, ...]]:
    """Splits several dims at once, and returns tuples of slices in row-major order."""
    allowed = max(_MULTIPLE * room, _FEW_TERMS)
    if terms <= allowed:
        return [tuple(slice(0, n) for n in shape)]
    most = math.prod(shape) * allowed // terms
    cuts = []
    for dim, n in enumerate(shape):
        length = max(most // math.prod(shape[dim + 1 :]), 1)
        cuts.append([slice(start, min(start + length, n)) for start in range(0, n, length)])
    return list(itertools.product(*cuts))


def cat_pieces(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenates the parts, but does not copy a single part."""
    return parts[0] if len(parts) == 1 else cat(parts, dim)


def narrow_to_piece(x: Tensor, dim: int, piece: slice) -> Tensor:
    """Narrows `x` to a piece, but adds no autograd node if the piece is the whole dim."""
    length = piece.stop - piece.start
    return x if length == x.shape[dim] else x.narrow(dim, piece.start, length)
