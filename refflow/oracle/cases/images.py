"""Cases for the ops that pad, rearrange or resize an image, or read it at given points."""

from __future__ import annotations

import itertools
from typing import Any

from refflow.oracle.case import Case, call
from refflow.oracle.cases.inputs import FLOATS, INF, NAN, Draw, Shape, cycle, given
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = (*FLOATS, "int64", "uint8")


@cases("nn.functional.pad constant_pad_nd")
def _constant_pad(draw: Draw, op: str) -> Cases:
    widths = [(), (0, 0), (-1, 2), (1, -2, 0, 3), (-1, 0, 0, -1), (1, 0, 2, 1, 1, 1), (-4, 1)]
    yield from varied(draw, lambda draw: call(draw(2, 2, 2, 3), (1, 2, 0, 1), value=1))
    yield from with_gradients("widths", draw, lambda d: [call(d(2, 3, 4), each) for each in widths])
    yield from with_gradients(
        "0-size", draw, lambda d: [call(d(0, 2), (1, 1, 1, 0)), call(d(), ())]
    )
    yield from rule(
        "NaN, infinities and zeros", *(call(draw(2), (1, 1), value=v) for v in (NAN, -INF))
    )
    x = draw(2, 3)
    yield from invalid(
        call(x, (1,)), call(x, (1,) * 6), call(x, (-4, 3)), call(x, (1, 1), value=1e99)
    )


@cases("nn.functional.pad")
def _pad_with_own_elements(draw: Draw, op: str) -> Cases:
    calls = [
        ((2, 4), (3, 0)),
        ((2, 3, 4), (-1, 2)),
        ((2, 3, 4), (1, -2, 2, 1)),
        ((0, 3, 4), (1, 1)),
        ((1, 2, 3, 2, 4), (1, 2, 0, 1, 2, 0)),
    ]
    x = draw(2, 3, 4)
    for mode in ("reflect", "replicate", "circular"):
        yield from _pad_mode(draw, mode, calls)
        yield from invalid(call(x, (5, 0), mode), call(x, (1,) * 6, mode), call(x, (1, 1), mode, 1))
        yield from invalid(call(x, (-2, -2), mode), call(draw(1, 0, 3), (1, 1), mode))
    yield from invalid(call(x, (1, 1), "mirror"))


def _pad_mode(draw: Draw, mode: str, calls: list[tuple[Shape, Shape]]) -> Cases:
    yield from varied(draw, lambda draw: call(draw(1, 2, 2, 3), (1, 2, 0, 1), mode))
    yield from with_gradients(
        "widths", draw, lambda d: [call(d(*s), pad, mode) for s, pad in calls]
    )


_GEOMETRIES: list[dict[str, Any]] = [
    {"stride": 2},
    {"padding": (1, 2)},
    {"dilation": (2, 1), "stride": (1, 3), "padding": 1},
]


@cases("nn.functional.unfold")
def _unfold(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 2, 3, 3), 2))
    yield from with_gradients(
        "geometry", draw, lambda d: [call(d(2, 3, 5, 6), (2, 3), **o) for o in _GEOMETRIES]
    )
    yield from with_gradients(
        "shapes", draw, lambda d: [call(d(2, 3, 3), 2), call(d(0, 2, 3, 3), 2)]
    )
    x = draw(1, 1, 3, 3)
    yield from invalid(call(x, 4), call(x, 0), call(x, 2, stride=0), call(draw(3, 3), 2))


@cases("nn.functional.fold")
def _fold(draw: Draw, op: str) -> Cases:
    windows = list(zip((4, 48, 10), _GEOMETRIES, strict=True))
    yield from varied(draw, lambda draw: call(draw(2, 4, 4), 3, 2))
    yield from with_gradients(
        "geometry", draw, lambda d: [call(d(2, 12, n), (5, 6), (2, 3), **o) for n, o in windows]
    )
    yield from with_gradients(
        "shapes", draw, lambda d: [call(d(8, 4), 3, 2), call(d(0, 4, 4), 3, 2)]
    )
    yield from invalid(call(draw(1, 5, 4), 3, 2), call(draw(1, 4, 5), 3, 2), call(draw(4), 3, 2))


@cases("pixel_shuffle pixel_unshuffle channel_shuffle")
def _shuffle(draw: Draw, op: str) -> Cases:
    calls = [
        ((9, 9, 3), 3),
        ((2, 12, 4, 6), 2),
        ((2, 4, 4, 2, 2), 2),
        ((2, 4, 2, 2), 1),
    ]
    yield from varied(draw, lambda draw: call(draw(1, 4, 2, 4), 2))
    yield from with_gradients("shapes", draw, lambda d: [call(d(*shape), n) for shape, n in calls])
    yield from with_gradients("0-size", draw, lambda d: [call(d(0, 4, 2, 2), 2)])
    yield from invalid(call(draw(1, 4, 2, 2), 3), call(draw(1, 4, 2, 2), 0), call(draw(4, 4), 2))


@cases("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(draw: Draw, op: str) -> Cases:
    rank = int(op[-2])
    image, kernel = (3, 4, 5)[-rank:], (3, 2, 3)[-rank:]

    def of(draw: Draw, batch: Shape = (2,), **options: Any) -> Case:
        bias = draw(3 * options.get("groups", 1))
        return call(draw(*batch, 4, *image), draw(4, 3, *kernel), bias, **options)

    options: list[dict[str, Any]] = [
        {"stride": (1, 3, 2)[-rank:], "padding": (1, 0, 2)[-rank:]},
        {"stride": 2, "padding": 1, "output_padding": 1},
        {"dilation": 3, "output_padding": 2},
        {"groups": 2},
        {"groups": 4, "stride": 4},
        {"batch": ()},
        {"batch": (0,)},
    ]
    small = (1, 2, 2)[-rank:]
    yield from varied(
        draw,
        lambda d: call(d(1, 2, *small), d(2, 2, *small), d(2)),
        (*FLOATS, "int64", "complex64"),
    )
    yield from with_gradients("geometry", draw, lambda d: [of(d, **each) for each in options])
    yield from invalid(
        of(draw, stride=0),
        of(draw, padding=9),
        of(draw, output_padding=1),
        of(draw, groups=3),
        call(draw(2, 3, *image), draw(4, 3, *kernel)),
        call(draw(2, 4, *image), draw(4, 3, *kernel), draw(4)),
    )


@cases("convolution")
def _convolution(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, transposed: bool, rank: int) -> Case:
        operands = draw(1, 2, *(3,) * rank), draw(2, 2, *(2,) * rank), draw(2)
        return call(*operands, [2] * rank, [1] * rank, [1] * rank, transposed, [0] * rank, 1)

    yield from varied(draw, lambda draw: of(draw, False, 2), FLOATS)
    kinds = list(itertools.product((False, True), (1, 2, 3)))
    yield from with_gradients("kinds", draw, lambda d: [of(d, *kind) for kind in kinds])
    yield from invalid(call(draw(2, 3), draw(2, 2, 2), None, [1], [0], [1], False, [0], 1))


@cases("conv_tbc")
def _time_first_convolution(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(4, 2, 2), draw(2, 2, 3), draw(3), 1), FLOATS)
    yield from invalid(
        call(draw(4, 2, 2), draw(2, 3, 3), draw(3)), call(draw(4, 2), draw(2, 2, 3), draw(3))
    )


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
