"""Cases for the ops that resize an image, or sample it at given points."""

from __future__ import annotations

import itertools
from typing import Any

from refflow.oracle.case import Case, call
from refflow.oracle.cases.inputs import FLOATS, INF, NAN, Draw, cycle, given
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = (*FLOATS, "int64", "uint8")


_TARGETS: list[dict[str, Any]] = [
    {"size": 9},
    {"size": 1},
    {"scale_factor": 1.7},
    {"scale_factor": 0.6},
    {"scale_factor": 0.6, "recompute_scale_factor": True},
]
_IMAGES = {1: (2, 2, 7), 2: (2, 2, 5, 7), 3: (1, 2, 4, 5, 3)}
_BLENDING = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def _resizing(draw: Draw, rank: int, **options: Any) -> Cases:
    shape = _IMAGES[rank]
    yield from with_gradients(
        "geometry", draw, lambda d: [call(d(*shape), **each, **options) for each in _TARGETS]
    )
    yield from rule(
        "channels_last", call(draw.but(layout="channels_last")(2, 5, *shape[2:]), 4, **options)
    )
    yield from rule("0-size", call(draw(0, *shape[1:]), 4, **options))


@cases("nn.functional.interpolate")
def _interpolate(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda d: call(d(1, 2, 3, 4), (5, 3), mode="bicubic"), FLOATS)
    for rank, mode in itertools.product(_IMAGES, ("nearest", "nearest-exact", "area")):
        yield from _resizing(draw, rank, mode=mode)
    for (mode, rank), aligned in itertools.product(_BLENDING.items(), (False, True)):
        yield from _resizing(draw, rank, mode=mode, align_corners=aligned)
    for mode in ("bilinear", "bicubic", "lanczos"):
        yield from _resizing(draw, 2, mode=mode, antialias=True)
        yield from rule("large", call(draw(1, 2, 67, 129), (9, 200), mode=mode, antialias=True))
    image = draw.but("uint8")(1, 2, 5, 7)
    yield from rule("bytes, lanczos", call(image, (9, 4), mode="lanczos", antialias=True))
    yield from _resizing(draw, 2, mode="bilinear", antialias=True, align_corners=True)
    for mode in ("nearest", "bilinear", "bicubic", "lanczos"):
        same = call(draw.but(grad=True)(1, 2, 5, 7), (5, 7), mode=mode, antialias=mode == "lanczos")
        yield from rule(f"gradient, {mode} at the same size", same)
    for dtype, mode in itertools.product(("float32", "float64"), ("nearest", "nearest-exact")):
        each = draw.but(dtype)
        for size, resized in ((26, 22), (14, 46), (2, 82), (2, 41), (49, 147)):
            row, image = each(1, 1, size), each(1, 1, 2, size)
            yield from rule(
                "sources", call(row, resized, mode=mode), call(image, (2, resized), mode=mode)
            )
        yield from rule(
            "sources", *(call(each(*s), scale_factor=1.1, mode=mode) for s in _IMAGES.values())
        )
    x = draw(1, 1, 3, 3)
    yield from invalid(call(x), call(x, 2, 2), call(x, 0), call(x, (2,)), call(draw(3, 3), 2))
    yield from invalid(*(call(x, 2, mode=mode) for mode in ("linear", "lanczos", "cubic")))
    yield from invalid(
        call(x, 2, align_corners=True),
        call(x, 2, antialias=True),
        call(x, 2, recompute_scale_factor=True),
    )


@cases("nn.functional.upsample nn.functional.upsample_nearest nn.functional.upsample_bilinear")
def _upsample(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(1, 2, 3, 4), (5, 7)), _DTYPES)
    yield from with_gradients(
        "geometry", draw, lambda d: [call(d(2, 2, 3, 4), scale_factor=(2, 1.5))]
    )
    yield from rule(
        "NaN, infinities and zeros", call(cycle([INF, *range(9), NAN], (1, 1, 4, 5)), (6, 8))
    )


def _sampling(
    draw: Draw, rank: int, *options: Any, reach: float = 0.9, small: bool = False
) -> Case:
    image, points = ((2, 2, 3), (1, 2, 2)) if small else ((3, 4, 5), (2, 3, 4))
    batch = 1 if small else 2
    grid = draw.uniform((batch, *points[-rank:], rank), -reach, reach)
    return call(draw(batch, 2, *image[-rank:]), grid, *options)


def _sampling_modes(draw: Draw, rank: int, modes: Any, paddings: Any) -> Cases:
    options = list(itertools.product(modes, paddings, (False, True)))
    yield from varied(
        draw, lambda d: _sampling(d, rank, *options[0], small=True), (*FLOATS, "int64")
    )
    yield from with_gradients(
        "modes", draw, lambda d: [_sampling(d, rank, *o, reach=2.5) for o in options]
    )
    x = draw(1, 1, *(4,) * rank)
    edges = cycle([-1, 0, 1, 0.25, -0.75, 3, 1], (1, *(3,) * rank, rank))
    edges = given(edges.base, grad=True)
    yield from rule("gradient at kinks and zeros", *(call(x, edges, *o) for o in options))
    grids = [draw(2, *(2,) * rank, rank), draw(1, *(2,) * rank, 4), draw(1, 2, rank)]
    yield from invalid(*(call(x, grid, *options[0]) for grid in grids))
    yield from rule("0-size", call(x, draw(1, *(0,) * rank, rank), *options[0]))


@cases("nn.functional.grid_sample")
def _grid_sample(draw: Draw, op: str) -> Cases:
    paddings = ("zeros", "border", "reflection")
    yield from _sampling_modes(draw, 2, ("bilinear", "nearest", "bicubic"), paddings)
    yield from _sampling_modes(draw, 3, ("bilinear", "nearest"), paddings)
    yield from invalid(
        _sampling(draw, 3, "bicubic"),
        _sampling(draw, 2, "area"),
        _sampling(draw, 2, "nearest", "wrap"),
    )


@cases("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sampler(draw: Draw, op: str) -> Cases:
    yield from _sampling_modes(draw, 3 if op.endswith("3d") else 2, (0, 1), (2,))


@cases("nn.functional.affine_grid affine_grid_generator")
def _affine_grid(draw: Draw, op: str) -> Cases:
    sizes = [(2, 1, 4, 5), (2, 1, 1, 3), (2, 3, 2, 3, 4)]
    options = list(itertools.product(sizes, (False, True)))
    yield from varied(draw, lambda draw: call(draw(2, 2, 3), (2, 1, 2, 3), False), FLOATS)
    yield from with_gradients(
        "geometry",
        draw,
        lambda d: [call(d(2, len(s) - 2, len(s) - 1), s, aligned) for s, aligned in options],
    )
    wrong = [(2, 1, 0, 3), (3, 1, 2, 2), (2, 1, 2), (2, 1, 2, 2, 2)]
    yield from invalid(*(call(draw(2, 2, 3), size, False) for size in wrong))
