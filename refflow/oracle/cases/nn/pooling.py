"""Cases for pooling over any number of dims, and for undoing it."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.oracle.case import Case, Input, Judged, call
from refflow.oracle.cases.inputs import FLOATS, INF, NAN, Draw, Shape, cycle, given
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = (*FLOATS, "int64", "uint8", "bool")
_WINDOWS: list[dict[str, Any]] = [
    {"stride": 2, "padding": 1},
    {"stride": 2, "ceil_mode": True},
    {"stride": 3, "padding": 1, "ceil_mode": True},
]


def _named(stem: str, ranks: str = "123", suffix: str = "") -> str:
    return " ".join(f"nn.functional.{stem}{rank}d{suffix}" for rank in ranks) + " "


def _rank(op: str) -> int:
    return int(op.removesuffix("_with_indices")[-2])


def _any_pooling(draw: Draw, rank: int, *arguments: Any, **options: Any) -> Cases:
    """Yields the cases that all poolings share. `arguments` must suit a size of (2, 2, 4)."""

    def of(x: Input) -> Case:
        return call(x, *arguments, **options)

    small, image = (2, 2, 4)[-rank:], (4, 5, 6)[-rank:]
    yield from varied(draw, lambda draw: of(draw(1, 2, *small)), _DTYPES)
    shapes = [(2, 3, *image), (3, *image), (0, 3, *image)]
    yield from with_gradients("shapes", draw, lambda d: [of(d(*shape)) for shape in shapes])
    yield from rule("channels_last", of(draw.but(layout="channels_last")(2, 3, *image)))
    special = draw.among([NAN, -INF, -INF, INF, *[0.0, 1.0, 2.0] * 2**rank], 1, 5, *image)
    yield from rule("NaN, infinities and zeros", of(special))
    yield from invalid(of(draw(*image)), of(draw(1, 1, 0, *image[1:])), of(draw(1, 1, 1, *image)))


@cases(_named("max_pool", "13") + _named("max_pool", suffix="_with_indices"))
def _max_pool(draw: Draw, op: str) -> Cases:
    rank = _rank(op)
    image = (5, 6, 7)[-rank:]
    options = [*_WINDOWS, {"stride": 1, "dilation": 2}, {"return_indices": True}]
    yield from _any_pooling(draw, rank, 2)
    yield from with_gradients(
        "geometry", draw, lambda d: [call(d(2, 3, *image), 3, **o) for o in options]
    )
    tied = draw.but(grad=True).among([-1, -2], 1, 3, *image)
    yield from rule("gradient at kinks and zeros", call(tied, 3, 2, 1))
    x = draw(1, 1, *image)
    yield from invalid(call(x, 9), call(x, 0), call(x, 2, padding=2), call(x, 2, -1))


@cases("avg_pool1d " + _named("avg_pool", "23"))
def _avg_pool(draw: Draw, op: str) -> Cases:
    rank = _rank(op)
    image = (5, 6, 7)[-rank:]
    options = [*_WINDOWS, *({**each, "count_include_pad": False} for each in _WINDOWS)]
    if rank > 1:
        options += [{"divisor_override": 5, "stride": (1, 2, 3)[-rank:]}]
    yield from _any_pooling(draw, rank, 2)
    yield from with_gradients(
        "geometry", draw, lambda d: [call(d(2, 3, *image), 3, **o) for o in options]
    )
    yield from rule("long", call(cycle([1], (1, 1, *(17,) * rank), "float16"), 17))
    x = draw(1, 1, *image)
    yield from invalid(call(x, 9), call(x, 0), call(x, 2, padding=2), call(x, 8, padding=2))
    if rank > 1:
        yield from invalid(call(x, 2, divisor_override=0))


@cases(_named("lp_pool"))
def _lp_pool(draw: Draw, op: str) -> Cases:
    image = (5, 6, 7)[-_rank(op) :]
    yield from _any_pooling(draw, _rank(op), 2, 2)
    yield from with_gradients(
        "orders",
        draw,
        lambda d: [
            call(d.uniform((2, 2, *image), 1, 2), p, 3, 2, True) for p in (1, 1.5, -2, INF, -INF)
        ],
    )
    yield from rule(
        "gradient at kinks and zeros", call(given(np.zeros((1, *image)), grad=True), 2, 2)
    )
    yield from invalid(call(draw(1, *image), 0, 2))


@cases("adaptive_avg_pool1d adaptive_max_pool1d nn.functional.adaptive_avg_pool3d")
@cases(_named("adaptive_max_pool") + _named("adaptive_max_pool", suffix="_with_indices"))
def _adaptive_pool(draw: Draw, op: str) -> Cases:
    rank = _rank(op)
    image = (4, 5, 7)[-rank:]
    sizes = [1, 9, (3, 2, 4)[-rank:], *([(None, 2, None)[-rank:]] if rank > 1 else [])]
    yield from _any_pooling(draw, rank, 3)
    yield from with_gradients("geometry", draw, lambda d: [call(d(2, 3, *image), n) for n in sizes])
    yield from rule("0-size", call(draw(2, 3, *image), 0))
    tied = draw.but(grad=True).among([-1, -2], 1, 3, *image)
    yield from rule("gradient at kinks and zeros", call(tied, 3))
    yield from invalid(call(draw(1, 1, *image), -1))


@cases(_named("fractional_max_pool", "23") + _named("fractional_max_pool", "23", "_with_indices"))
def _fractional_pool(draw: Draw, op: str) -> Cases:
    rank = _rank(op)
    image = (7, 9, 11)[-rank:]

    def of(draw: Draw, shape: Shape, *arguments: Any, **options: Any) -> Case:
        constant = draw.but(grad=False, layout="contiguous")
        planes = (1, *shape[:-rank])[-2:]
        samples = constant.uniform((*planes, rank), 0, 0.99)
        return call(draw(*shape), *arguments, _random_samples=samples, **options)

    small = (1, 2, *(2, 3, 3)[-rank:])
    yield from varied(draw, lambda d: of(d, small, (1, 2, 2)[-rank:], 1), (*FLOATS, "int64"))
    yield from with_gradients(
        "geometry",
        draw,
        lambda draw: [
            of(draw, (2, 3, *image), 2, 5, return_indices=True),
            of(draw, (2, 3, *image), (1, 2, 3)[-rank:], output_ratio=(0.6,) * rank),
            of(draw, (3, *image), 3, (2, 3, 4)[-rank:]),
        ],
    )
    yield from rule("dtypes", *(of(draw.but(each), (2, 3, *image), 2, 5) for each in FLOATS))
    yield from rule("seeded", call(draw(2, 3, *image), 2, 4).but(judged=Judged.SEEDED))
    shape = (1, 1, *image)
    yield from invalid(of(draw, shape, 2), of(draw, shape, 2, 9))
    yield from rule("empty kernel", of(draw, shape, 0, 2))


@cases(_named("max_unpool"))
def _unpool(draw: Draw, op: str) -> Cases:
    rank = _rank(op)
    image = (1, 2, 3)[-rank:]

    def of(x: Input, step: int = 2, **options: Any) -> Case:
        places = np.arange(np.prod(image)).reshape(image) * step
        return call(x, given(np.broadcast_to(places, x.values.shape), "int64"), 2, **options)

    larger = [2 * size + 1 for size in image]
    yield from varied(draw, lambda draw: of(draw(2, 2, *image)), _DTYPES)
    yield from with_gradients(
        "geometry",
        draw,
        lambda draw: [
            of(draw(3, *image)),
            of(draw(0, 3, *image)),
            of(draw(1, 2, *image), output_size=larger),
            of(draw(1, 2, *image), output_size=[1, 2, *larger]),
            of(draw(1, 2, *image), stride=3, padding=(0, 1, 1)[-rank:]),
        ],
    )
    x = draw(1, 1, *image)
    yield from invalid(of(x, 50), of(x, -1), of(x, output_size=[9] * rank), call(x, x, 2))


@cases("nn.functional.max_pool2d")
def _max_pool2d(draw: Draw, op: str) -> Cases:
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
def _adaptive_avg_pool2d(draw: Draw, op: str) -> Cases:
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
