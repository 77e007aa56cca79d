"""Cases for non-maximum suppression, the pooling of regions, and deformable convolution."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from refflow.oracle.case import Case, Input, call
from refflow.oracle.cases.inputs import FLOATS, INF, NAN, VECTOR_EDGES, Draw, cycle, given
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = (*FLOATS, "int64")
_NOT_FINITE = "NaN, infinities and zeros"


def _boxes(draw: Draw, count: int, reach: int = 8, images: int = 0) -> Input:
    """Draws boxes with corners at multiples of 0.25, so that ties occur. Some leave the image."""
    quarters = draw.indices(4 * reach, count, 2, 2).values / 4
    corners = np.hstack([quarters[:, 0] - 2, quarters[:, 0] + quarters[:, 1] - 2])
    if images:
        corners = np.hstack([draw.indices(images, count, 1).values, corners])
    return given(corners, draw.dtype)


@cases("vision.nms")
def _nms(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda d: call(_boxes(d, 12), d(12), 0.3), _DTYPES)
    yield from rule("lengths", *(call(_boxes(draw, n), draw(n), 0.4) for n in VECTOR_EDGES))
    for threshold in -1.0, 0.0, 0.25, 1 / 3, 0.5, 1.0:
        yield from rule("ties", call(_boxes(draw, 60, 2), draw.among([1, 2], 60), threshold))
    yield from rule(
        _NOT_FINITE,
        call(_boxes(draw, 9), cycle([1, NAN, INF, -INF], (9,)), 0.2),
        call(cycle([0, 1, 3, 4, NAN, 0, 0, 2, INF], (18, 4)), draw(18), 0.2),
    )
    yield from rule("0-size", call(draw(0, 4), draw(0), 0.5))
    yield from rule("large", call(_boxes(draw, 1501, 60), draw(1501), 0.6))
    shapes = ((3, 5), (3,)), ((3, 4), (2,)), ((4,), (4,)), ((3, 4), (3, 1))
    yield from invalid(*(call(draw(*boxes), draw(*scores), 0.5) for boxes, scores in shapes))
    yield from invalid(call(draw(3, 4), draw.but("float64")(3), 0.5))


def _regions(draw: Draw, *options: Any, count: int = 5) -> Case:
    return call(draw(2, 3, 6, 7), _boxes(draw, count, images=2), *options)


@cases("vision.roi_align vision.roi_pool")
def _roi_pooling(draw: Draw, op: str) -> Cases:
    usual = (1.0, 2) if op.endswith("align") else ()
    yield from varied(draw, lambda d: _regions(d, 2, *usual), _DTYPES)
    options: Any = itertools.product((1, (2, 3), 5), (1.0, 0.5))
    if usual:
        options = itertools.product((1, (2, 3)), (1.0, 0.5), (-1, 1, 3), (False, True))
    for each in options:
        yield from with_gradients("geometry", draw, lambda d: [_regions(d, *each)])  # noqa: B023
    # The boxes are empty, inverted, far outside the image, much larger than it, and just larger.
    corners = [[2, 2, 2, 2], [5, 4, 1, 1], [40, 40, 50, 50], [-9, -9, 20, 20], [-1, -1, 7, 6]]
    odd = given([[0, *each] for each in corners])
    yield from with_gradients("odd boxes", draw, lambda d: [call(d(1, 2, 6, 7), odd, 2, *usual)])
    yield from rule("gradient, ties", call(draw.but(grad=True).among([1, 2], 1, 2, 6, 7), odd, 2))
    inside = given([[0, 1, 1, 3, 3], [0, 2, 0, 6, 4]])
    yield from rule(_NOT_FINITE, call(cycle([*range(17), NAN, 0, INF], (1, 2, 6, 7)), inside, 2))
    yield from with_gradients("0-size", draw, lambda d: [_regions(d, 2, count=0)])
    large = draw.but(grad=True)(2, 131, 12, 11), _boxes(draw, 23, images=2)
    yield from rule("gradient, large", call(*large, (3, 2), *usual))
    yield from invalid(call(draw(1, 2, 4, 4), draw(2, 4), 2))
    yield from invalid(call(draw(1, 2, 6, 7), given(inside.base, "float64"), 2))


def _deformed(
    draw: Draw, output: Any = (3, 3), groups: Any = (1, 1), full: bool = True, **steps: Any
) -> Case:
    pairs = 6 * groups[1]
    operands = draw(2, 4, 4, 5), draw(2, 2 * pairs, *output), draw(2, 4 // groups[0], 2, 3)
    if not full:
        return call(*operands, **steps)
    return call(*operands, draw(2), mask=draw(2, pairs, *output), **steps)


@cases("vision.deform_conv2d")
def _deform_conv2d(draw: Draw, op: str) -> Cases:
    yield from varied(draw, _deformed, _DTYPES)
    yield from with_gradients(
        "geometry",
        draw,
        lambda d: [
            _deformed(d, full=False),
            _deformed(d, groups=(2, 1)),
            _deformed(d, groups=(2, 4)),
            _deformed(d, (3, 3), stride=(2, 1), padding=(1, 0)),
            _deformed(d, (4, 3), padding=1, dilation=2),
        ],
    )
    x = draw.but(grad=True)
    whole = x.among([0, 0, 1, -1, 9], 1, 8, 3, 3)
    yield from rule("gradient at kinks and zeros", call(x(1, 2, 4, 4), whole, x(3, 2, 2, 2)))
    yield from rule("0-size", call(draw(0, 2, 4, 4), draw(0, 8, 3, 3), draw(3, 2, 2, 2)))
    large = x(2, 10, 19, 21), x(2, 18, 19, 21), x(5, 10, 3, 3)
    yield from rule("gradient, large", call(*large, padding=1))
    yield from invalid(_deformed(draw, (3, 4)), _deformed(draw, groups=(1, 3)))
    yield from invalid(_deformed(draw, padding=-1), _deformed(draw, dilation=9))
