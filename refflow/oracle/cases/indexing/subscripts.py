"""Cases for ops that take indices or masks.

If several writes go to one element, it is undefined which of them wins. So cases that overwrite
repeat an index only to write the same value, while cases that accumulate repeat indices freely.
"""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Case, call
from refflow.oracle.cases.inputs import LONG, NOT_FINITE_OR_ZERO, Draw, cycle, given, index
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_ALL = slice(None)


@cases("gather")
def _gather(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(3, 4), 1, draw.indices(4, 3, 5)))
    yield from with_gradients(
        "shapes",
        draw,
        lambda draw: [
            call(draw(3, 4, 2), -3, draw.indices(3, 2, 3, 1)),
            call(draw(), 0, given(0, "int64")),
            call(draw(3, 4), 0, draw.indices(3, 0, 4)),
        ],
    )
    yield from rule("dtypes", call(draw(4), 0, given([3, 0], "int32")))
    yield from rule("large", call(draw(269, 523), 1, draw.indices(523, 269, 301)))
    wrong = [index([4]), index([-1]), index(0), index([0], [0], [0], [0]), given([[0.0]])]
    yield from invalid(*(call(draw(3, 4), 1, each) for each in wrong))
    yield from invalid(call(draw(3, 4), 2, index([0])))


@cases("scatter scatter_add")
def _scatter(draw: Draw, op: str) -> Cases:
    places = index([2, 0], [1, 3], [3, 0])
    yield from varied(draw, lambda draw: call(draw(3, 4), 1, places, draw(3, 2)))
    yield from with_gradients(
        "shapes",
        draw,
        lambda draw: [
            call(draw(4, 3), -2, index([2, 0], [1, 3]), draw(2, 2)),
            call(draw(), 0, given(0, "int64"), draw()),
            call(draw(3, 4), 0, draw.indices(3, 0, 4), draw(0, 4)),
        ],
    )
    yield from rule("shapes", call(draw(3, 4), 1, places, draw(4, 3)))
    wrong = [index([4]), index([-1]), index(0), index([0, 1, 2]), given([[0.0]])]
    yield from invalid(*(call(draw(3, 4), 1, each, draw(3, 2)) for each in wrong))
    yield from invalid(call(draw(3, 4), 1, places, draw.but("float64")(3, 2)))
    repeats = draw.indices(4, 3, 9)
    if op == "scatter":
        yield from with_gradients(
            "Python numbers", draw, lambda d: [call(d(3, 4), 1, repeats, 2.5)]
        )
        for how in ("add", "multiply", "divide"):
            yield from rule("options", call(draw(3, 4), 1, repeats, draw(3, 9), reduce=how))
    else:
        yield from with_gradients("repeats", draw, lambda d: [call(d(3, 4), 1, repeats, d(3, 9))])
        yield from _many_into_one()
        yield from rule("large", call(draw(269, 9), 1, draw.indices(9, 269, 523), draw(269, 523)))


def _many_into_one() -> Cases:
    for dtype in ("float32", "float16", "bfloat16"):
        zeros, ones = cycle([0], (LONG,), "int64"), cycle([1], (LONG,), dtype)
        yield from rule("long", call(given([0, 0], dtype), 0, zeros, ones))


@cases("index_select index_add")
def _slices(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, shape: tuple[int, ...], dim: int, places: Any, **options: Any) -> Case:
        picked = [places.values.size if at == dim % len(shape) else n for at, n in enumerate(shape)]
        source = [draw(*picked)] if op == "index_add" else []
        return call(draw(*shape), dim, places, *source, **options)

    yield from varied(draw, lambda draw: of(draw, (2, 4, 3), 1, index(3, 0, 3)))
    yield from with_gradients(
        "shapes",
        draw,
        lambda draw: [
            of(draw, (4, 35), 0, index(1, 1, 2)),
            of(draw, (2, 4), -1, given([3, 0], "int32")),
            of(draw, (3, 2), 0, index()),
            of(draw, (3, 0), 0, index(1)),
            of(draw, (), 0, index(0)),
        ],
    )
    yield from rule("large", of(draw, (523, 269), 0, draw.indices(523, 601)))
    wrong = [index(4), index(-1), index([0], [1]), given([0.0])]
    yield from invalid(*(of(draw, (4, 2), 0, each) for each in wrong), of(draw, (4,), 1, index(0)))
    if op == "index_add":
        yield from with_gradients(
            "options", draw, lambda d: [of(d, (4,), 0, index(1, 1), alpha=-2)]
        )
        yield from _many_into_one()
        yield from invalid(call(draw(4, 2), 0, index(0), draw(2, 2)))


def _keys() -> list[Any]:
    """Returns subscripts for a tensor of shape (3, 4, 5). No subscript repeats an element."""
    rows = given([True, False, True], "bool")
    basic = [1, -1, (0, 2, -1), slice(1, None), slice(5, 9), (..., slice(None, None, 2)), None, ...]
    advanced = [
        index(2, -3),
        [2, 0],
        (_ALL, index(3, 0), index(1, 4)),
        (index(2, 0), _ALL, index(1, 4)),
        (index([2], [0]), index(1, 3)),
        (1, None, index(0, 2)),
        index(),
        given(1, "int64"),
    ]
    masks = [rows, (rows, 1), cycle([True, False, False], (3, 4), "bool"), True, False]
    return [*basic, *advanced, *masks]


def _wrong_keys() -> list[Any]:
    mismatched = (index(0, 1), index(0, 1, 2))
    tensors = [index(3), index(-4), given([0.0]), given([True, False], "bool"), mismatched]
    return [3, -4, (0, 0, 0, 0), slice(None, None, 0), slice(None, None, -1), 1.5, *tensors]


@cases("Tensor.__getitem__")
def _getitem(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(3, 4, 2), (index(2, 0, 2), slice(1, 3))))
    yield from with_gradients("keys", draw, lambda d: [call(d(3, 4, 5), key) for key in _keys()])
    yield from rule("0-d and 0-size", call(draw(), ()), call(draw(), None), call(draw(0, 2), _ALL))
    yield from rule("large", call(draw(523, 269), draw.indices(523, 601)))
    yield from invalid(*(call(draw(3, 4, 5), key) for key in _wrong_keys()), call(draw(), 0))


@cases("Tensor.__setitem__")
def _setitem(draw: Draw, op: str) -> Cases:
    def columns(draw: Draw) -> Case:
        written = draw.but(layout="contiguous") if draw.layout == "expanded" else draw
        return call(written(3, 4), (_ALL, index(2, 0)), draw(3, 2))

    yield from varied(draw, columns)
    for key in _keys():
        yield from rule("keys", call(draw(3, 4, 5), key, 2.5), call(draw(3, 4, 5), key, draw()))
    yield from rule("broadcast", *(call(draw(3, 4), key, draw(1, 4)) for key in (1, index(0, 2))))
    yield from rule("promotion", call(draw.but("int32")(3), slice(1, 3), draw(2, std=9)))
    yield from invalid(*(call(draw(3, 4, 5), key, 1.0) for key in _wrong_keys()))
    yield from invalid(call(draw(3, 4), 0, draw(3)), call(draw(3, 4), index(0), draw(3)))


@cases("index_put")
def _index_put(draw: Draw, op: str) -> Cases:
    places, repeats = (index(2, 0), index(1, -1)), (index(1, 1, 0, 1),)
    yield from varied(draw, lambda draw: call(draw(3, 4), places, draw(2)))
    yield from varied(draw, lambda draw: call(draw(3, 4), repeats, draw(4, 4), accumulate=True))
    rows = (given([True, False, True], "bool"),)
    yield from with_gradients("broadcast", draw, lambda d: [call(d(3, 4), rows, d(4))])
    yield from rule("0-d and 0-size", call(draw(3), (index(),), draw()))
    yield from invalid(call(draw(3), (index(3),), draw()), call(draw(3, 4), places, draw(3)))
    yield from invalid(call(draw(3, 4), places, draw.but("float64")(2)))


@cases("nonzero")
def _nonzero(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw.among([0, 1], 2, 3, 4)))
    yield from rule("NaN, infinities and zeros", call(given(NOT_FINITE_OR_ZERO)))
    for x in (given(1.0), given(0.0), draw(0, 2), draw.among([0, 1], 3, 4)):
        yield from rule("shapes", call(x), call(x, as_tuple=True))
    yield from rule("large", call(draw.mask(523, 269)))


@cases("masked_select")
def _masked_select(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 4), draw.mask(2, 3, 4)))
    yield from with_gradients(
        "broadcast", draw, lambda d: [call(d(3, 4), d.mask(4)), call(d(4), d.mask(3, 1))]
    )
    yield from rule(
        "0-d and 0-size", call(draw(), given(True, "bool")), call(draw(0), draw.mask(0))
    )
    yield from invalid(call(draw(3), draw(3)), call(draw(3), draw.mask(2)))
