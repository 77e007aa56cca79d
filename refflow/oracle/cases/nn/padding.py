"""Cases for the ops that pad an image, cut it into patches or shuffle its pixels."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import call
from refflow.oracle.cases.inputs import INF, NAN, Draw, Shape
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients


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
