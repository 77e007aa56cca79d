"""Plans for what a graph has fused: csrc/kernels/chain.c, and layer.c or winograd.c."""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from refflow._fast.convolution import or_else, suits_winograd, winograd_plan
from refflow._fast.loops import Unsupported
from refflow._fast.native import lib, new_plan, variants_address
from refflow._fast.pointwise import constants_of, find_loop
from refflow._fast.staging import contiguous, staged, with_innermost
from refflow._fast.windows import axes_of, padded_to
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.core.primitive import Primitive
from refflow.ops.fusions import Link, Number
from refflow.ops.rules.windows import Window


def chain_attributes(
    names: Mapping[Primitive, str], *, numbers: Sequence[Number], links: Sequence[Link]
) -> tuple[list[int], list[int]]:
    """The words that the entry point in chain.c reads."""
    words: list[int] = []
    for link in links:
        constants = [*constants_of(link.primitive, dict(link.attributes)), 0, 0, 0]
        words += variants_address((f"pointwise_{names[link.primitive]}",)), link.dtype.code
        words += *map(_bits, constants[: lib.MAX_CONSTANTS]), len(link.slots), *link.slots
    return [word for x in numbers for word in (x.dtype.code, _bits(x.value))], words


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("d", number), sys.byteorder, signed=True)


def layer(
    names: Mapping[Primitive, str],
    y: Layout,
    x: Layout,
    panels: Layout,
    bias: Layout | None,
    residual: Layout | None,
    *,
    window: Window,
    filters: int,
    numbers: Sequence[Number],
    activation: Link | None,
) -> Kernel:
    given = [each for each in (y, x, panels, bias, residual) if each]
    if any(each.dtype is not dtypes.float32 for each in given):
        raise Unsupported
    wanted = [with_innermost(1, each) if each.ndim == 4 else contiguous(each) for each in given]
    epilogue = {"has_bias": bool(bias), "has_residual": bool(residual)}
    fields: dict[str, Any] = {"epilogue": epilogue | _activation(names, numbers, activation)}
    plan = new_plan(
        "LayerPlan",
        "layer",
        images=x.shape[0],
        channels=x.shape[1],
        filters=filters,
        axes=padded_to(2, axes_of(window, x.shape, y.shape)),
        **fields,
    )
    direct = staged(plan, given, wanted)
    if not suits_winograd(x, y, window, 1):
        return direct
    plan = winograd_plan("winograd_layer", wanted[1], wanted[0], window.padding, (0, 0), **fields)
    return or_else(staged(plan, given, wanted), direct)


def _activation(
    names: Mapping[Primitive, str], numbers: Sequence[Number], link: Link | None
) -> dict[str, Any]:
    """Those that only clamp are done in registers, and the others by their loops."""
    unclamped = {"low": -inf, "high": inf}
    if link is None:
        return unclamped
    name, limits = names[link.primitive], [each.value for each in numbers]
    if name == "relu":
        return {"low": 0, "high": inf}
    if name == "clamp" and link.slots == (0, 1, 2) and limits[0] <= limits[1]:
        return {"low": limits[0], "high": limits[1]}
    if link.slots != (0,):
        raise Unsupported
    return unclamped | {
        "activation": find_loop(name, [dtypes.float32] * 2),
        "constants": constants_of(link.primitive, dict(link.attributes)),
    }
