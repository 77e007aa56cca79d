"""Cases for convolutions."""

from __future__ import annotations

import itertools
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
def _general_convolution(draw: Draw, op: str) -> Cases:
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
