"""Encodes the attributes of a graph's fusions as the numbers that chain.c and layer.c read."""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from refflow._fast.runtime.native import lib, variants_address
from refflow.core.dispatch.primitive import Primitive
from refflow.ops.fusions import Link, Number
from refflow.ops.rules.windows import Window

Names = Mapping[Primitive, str]
"""The name of each pointwise primitive's loop."""


def chain_attributes(
    names: Names, *, numbers: Sequence[Number], links: Sequence[Link]
) -> tuple[list[int], list[int]]:
    words: list[int] = []
    for link in links:
        constants = [*_constants(link), 0, 0, 0][: lib.MAX_CONSTANTS]
        words += _variants(names, link), link.dtype.code, *map(_bits, constants)
        words += len(link.slots), *link.slots
    return [word for x in numbers for word in (x.dtype.code, _bits(x.value))], words


def layer_attributes(
    names: Names,
    *,
    window: Window,
    filters: int,
    numbers: Sequence[Number],
    activation: Link | None,
) -> tuple[Any, ...]:
    """Encodes a fused layer.

    An activation that only clamps is applied in registers. Any other runs as a separate loop.
    """
    if activation is None:
        return window, -inf, inf, 0
    name, limits = names[activation.primitive], [each.value for each in numbers]
    if name == "relu":
        return window, 0, inf, 0
    if name == "clamp" and activation.slots == (0, 1, 2) and limits[0] <= limits[1]:
        return window, limits[0], limits[1], 0
    return window, -inf, inf, _variants(names, activation), *_constants(activation)


def _variants(names: Names, link: Link) -> int:
    name = names[link.primitive]
    return variants_address((f"pointwise_{name}",)) if name else 0


def _constants(link: Link) -> list[float]:
    return [dict(link.attributes)[name] for name in link.primitive.attribute_names]


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("d", number), sys.byteorder, signed=True)
