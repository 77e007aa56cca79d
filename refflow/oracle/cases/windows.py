"""Cases for ops that slide a window over an image: convolution and pooling."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Case, call
from refflow.oracle.cases.inputs import FLOATS, INF, NAN, Draw, Shape, cycle
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_GEOMETRIES: list[dict[str, Any]] = [
    {"stride": 2},
    {"padding": 1},
    {"dilation": 2},
    {"stride": 2, "padding": 3, "dilation": 2},
    {"padding": "same"},
    {"padding": "valid"},
]


@cases("conv1d conv2d conv3d")
def _convolution(draw: Draw, op: str) -> Cases:
    rank = int(op[-2])
    image, kernel = (6, 5, 7)[-rank:], (3, 2, 3)[-rank:]

    def of(draw: Draw, batch: Shape = (2,), channels: int = 4, filters: int = 6, **o: Any) -> Case:
        weight = draw(filters, channels // o.get("groups", 1), *o.pop("kernel", kernel))
        return call(draw(*batch, channels, *o.pop("image", image)), weight, draw(filters), **o)

    yield from varied(
        draw, lambda draw: of(draw, (2,), 2, 2, image=(3,) * rank), (*FLOATS, "int64")
    )
    yield from rule("dtypes", of(draw.but("complex64")))
    yield from with_gradients("geometry", draw, lambda d: [of(d, **each) for each in _GEOMETRIES])
    yield from with_gradients(
        "options",
        draw,
        lambda draw: [
            call(draw(2, 3, *image), draw(2, 3, *kernel)),
            of(draw, stride=(1, 3, 2)[-rank:], padding=(1, 0, 2)[-rank:]),
            of(draw, groups=2),
            of(draw, filters=4, groups=4, padding=1),
            of(draw, kernel=(1,) * rank),
            of(draw, kernel=(1,) * rank, stride=2),
            of(draw, kernel=image),
            of(draw, batch=()),
            of(draw, batch=(0,)),
        ],
    )
    spoiled = cycle([NAN, *range(40), INF, *range(40)], (1, 2, *image))
    yield from rule("NaN, infinities and zeros", call(spoiled, draw(2, 2, *kernel), padding=1))
    for dtype in ("float32", "float16"):
        ones = cycle([1], (1, 1400, *kernel), dtype)
        yield from rule("long", call(ones, ones))
    wide = {"image": (700, 29, 9)[rank - 1 : rank] * rank, "padding": 1}
    yield from with_gradients("tile edges", draw, lambda d: [of(d, (1,), 9, 17, padding=1)])
    yield from with_gradients("large", draw, lambda d: [of(d, (2,), 35, 37, **wide)])
    if rank == 2:
        last = draw.but(layout="channels_last")
        yield from rule("large", of(last, (2,), 35, 37, **wide))
        yield from rule("large", of(draw, (1,), 300, 70, image=(15, 14), kernel=(1, 1)))
        yield from rule("large", of(draw, (1,), 3, 19, image=(67, 70), kernel=(7, 7), stride=2))
    yield from invalid(
        call(draw(2, 3, *image), draw(2, 4, *kernel)),
        call(draw(2, 3, *kernel), draw(2, 3, *image)),
        call(draw(*image), draw(2, 3, *kernel)),
        call(draw(2, 3, *image), draw(2, 3, *kernel), draw(3)),
        call(draw(2, 3, *image), draw.but("float64")(2, 3, *kernel)),
        of(draw, stride=0),
        of(draw, padding=-1),
        of(draw, groups=4),
        of(draw, padding="same", stride=2),
    )


@cases("nn.functional.max_pool2d")
def _max_pool(draw: Draw, op: str) -> Cases:
    options: list[dict[str, Any]] = [
        {"stride": 2, "padding": 1},
        {"stride": 1, "dilation": 2},
        {"stride": 2, "ceil_mode": True},
        {"stride": (3, 2), "padding": 1, "ceil_mode": True},
        {"return_indices": True},
    ]
    yield from varied(draw, lambda draw: call(draw(2, 2, 2, 4), 2))
    yield from with_gradients(
        "geometry", draw, lambda d: [call(d(2, 3, 6, 7), 3, **o) for o in options]
    )
    yield from with_gradients(
        "shapes", draw, lambda d: [call(d(3, 4, 5), (1, 2)), call(d(0, 1, 2, 2), 2)]
    )
    for layout in (None, "channels_last"):
        each = draw.but(layout=layout)
        special = each.among([NAN, -INF, -INF, INF, 0.0, 1.0], 1, 9, 5, 5)
        yield from rule("NaN, infinities and zeros", call(special, 2, 1, 1))
        tied = each.but(grad=True).among([-1, -2], 1, 9, 5, 5)
        yield from rule("gradient at kinks and zeros", call(tied, 3, 2, 1, return_indices=True))
        yield from with_gradients("large", each, lambda d: [call(d(2, 19, 45, 67), 3, 2, 1)])
    x = draw(1, 1, 4, 4)
    yield from invalid(call(x, 5), call(x, 0), call(x, 2, padding=2), call(x, 2, -1))
    yield from invalid(call(draw(4, 4), 2), call(draw(1, 0, 4, 4), 2))


@cases("nn.functional.adaptive_avg_pool2d")
def _adaptive_pool(draw: Draw, op: str) -> Cases:
    sizes = [1, (2, 3), (None, 2), (7, 9), 0]
    yield from varied(draw, lambda draw: call(draw(1, 2, 3, 4), 2))
    yield from varied(draw, lambda draw: call(draw(2, 2, 2, 3), 1), FLOATS)
    yield from with_gradients("geometry", draw, lambda d: [call(d(2, 3, 5, 7), n) for n in sizes])
    yield from with_gradients(
        "shapes", draw, lambda d: [call(d(3, 4, 4), 2), call(d(0, 1, 2, 2), 1)]
    )
    yield from rule("long", call(cycle([1], (1, 1, 67, 67), "float16"), 1))
    yield from rule("large", call(draw(2, 1030, 7, 7), 1))
    yield from invalid(call(draw(1, 1, 4, 4), -1), call(draw(1, 1, 0, 4), 2), call(draw(4), 2))
