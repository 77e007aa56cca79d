"""Plans for what a graph has fused: csrc/kernels/chain.c, and layer.c or winograd.c."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from refflow._fast.convolution import or_else, suits_winograd, winograd_plan
from refflow._fast.loops import Unsupported
from refflow._fast.native import ffi, find, kernel_of, lib, new_plan
from refflow._fast.pointwise import constants_of, find_loop, template_fields
from refflow._fast.staging import contiguous, staged, with_innermost
from refflow._fast.windows import axes_of, padded_to
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.core.primitive import Primitive
from refflow.ops.fusions import Link, Number
from refflow.ops.rules.windows import Window

_C_TYPES = {dtypes.float32: "float", dtypes.float64: "double", dtypes.bool: "_Bool"}


def chain(
    names: Mapping[Primitive, str],
    result: Layout,
    arrays: Sequence[Layout],
    *,
    numbers: Sequence[Number],
    links: Sequence[Link],
) -> Kernel:
    layouts = [result, *arrays]
    if (
        len(layouts) > lib.MAX_OPERANDS
        or len(links) > lib.MAX_LINKS
        or len(numbers) > lib.MAX_NUMBERS
    ):
        raise Unsupported
    kinds = [x.dtype for x in arrays] + [x.dtype for x in numbers] + [x.dtype for x in links]
    fields = []
    for own, link in enumerate(links, len(kinds) - len(links)):
        slots = [-1 if own == len(kinds) - 1 else own, *link.slots]  # in C, the result is first
        fields.append(
            {
                "loop": find_loop(names[link.primitive], [kinds[at] for at in slots]),
                "slots": [at + 1 for at in slots],
                "constants": constants_of(link.primitive, dict(link.attributes)),
            }
        )
    runs = [ffi.new(f"{_C_TYPES[x.dtype]}[]", [x.value] * lib.CHAIN_RUN) for x in numbers]
    loop = ffi.cast("PointwiseLoop", find("chain").address)
    plan = {
        "tiling": template_fields(loop, layouts, [each.dtype for each in layouts]),
        "link_count": len(links),
        "number_count": len(numbers),
        "links": fields,
        "numbers": [ffi.cast("char *", each) for each in runs],
    }
    kernel = kernel_of(ffi.new("ChainPlan *", plan), len(layouts))
    vars(kernel)["runs"] = runs  # the plan does not keep them alive
    return kernel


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
