"""Cases for ops that combine the elements along some dims: reductions, scans, softmax, sorting.

The signature says whether `dim` may be several dims or absent, and which options there are.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from refflow.core.tensor import dtypes
from refflow.oracle.case import Case, Input, Named, call
from refflow.oracle.cases.inputs import (
    FLOATS,
    INF,
    INTEGERS,
    LARGE,
    LONG,
    NAN,
    VECTOR_EDGES,
    Draw,
    cycle,
    given,
    limits,
)
from refflow.oracle.cases.rules import (
    Cases,
    cases,
    invalid,
    parameters,
    rule,
    takes,
    varied,
    with_gradients,
)

REDUCTIONS = """
    sum mean prod var std logsumexp any all count_nonzero amax amin argmax argmin
    cumsum cumprod softmax log_softmax nn.functional.softmax nn.functional.log_softmax
"""

Along = Callable[[Input, int], Case]

_SPECIAL_ROWS = [
    [3.0, NAN, 1.0, 2.0],
    [NAN, NAN, NAN, NAN],
    [1.0, INF, 2.0, 3.0],
    [1.0, -INF, 2.0, 3.0],
    [INF, -INF, 1.0, 0.0],
    [-INF, -INF, -INF, -INF],
    [0.0, -0.0, 0.0, -0.0],
]
_ZEROS_AND_TIES = [[0, 2, 3], [0, 0, 3], [0, 0, 0], [2, 2, 2], [3, 1, 3], [1, 3, 1]]


@cases(REDUCTIONS)
def reduction(draw: Draw, op: str) -> Cases:
    yield from along_a_dim(draw, call)
    yield from _magnitudes(draw, call)
    yield from rule("gradient at kinks and zeros", call(given(_ZEROS_AND_TIES, grad=True), 1))
    yield from _options(draw, op)


def along_a_dim(draw: Draw, along: Along) -> Cases:
    yield from varied(draw, lambda draw: along(draw(2, 4, 2, 2), 1))
    yield from with_gradients("each dim", draw, lambda d: [along(d(3, 2, 5), n) for n in (0, -1)])
    yield from with_gradients(
        "0-d and 0-size",
        draw,
        lambda draw: [along(draw(), 0), along(draw(2, 0), 1), along(draw(0, 3), -1)],
    )
    yield from rule("one element", along(draw(3, 1), 1), along(draw(), -1))
    for dtype in FLOATS:
        yield from rule("NaN, infinities and zeros", along(given(_SPECIAL_ROWS, dtype), 1))
    late_nan = cycle([*range(36), NAN, 5], (2, 38))
    yield from rule("NaN, infinities and zeros", along(late_nan, 1), along(late_nan, 0))
    for dtype in ("float32", "int64"):
        yield from rule("ties", along(given(_ZEROS_AND_TIES, dtype), 1))
    yield from rule("ties", *(along(draw.among([0, 1, 2], 35, 67), dim) for dim in (0, 1)))
    for dtype in INTEGERS:
        yield from rule("integer limits", along(cycle(limits(dtype), (2, 9), dtype), 1))
    for length in VECTOR_EDGES:
        yield from rule("vector edges", along(draw(3, length), 1), along(draw(3, length), 0))
    yield from rule("vector edges", along(draw.but(layout="offset")(5, 35), 1))
    yield from invalid(along(draw(2, 3), 2), along(draw(2, 3), -3), along(draw(), 1))


def _magnitudes(draw: Draw, along: Along) -> Cases:
    """Yields inputs that expose a narrow accumulator or an unstable formula."""
    for dtype in ("float16", "bfloat16", "float32"):
        ones = [cycle([1], (LONG, 2), dtype), cycle([1], (2, LONG), dtype)]
        yield from rule("long", along(ones[0], 0), along(ones[1], 1))
    yield from rule("long", along(draw.uniform((LONG,), 0.9, 1.1), 0))
    yield from rule("long", along(draw.but("int8").among([1, -1], LONG), 0))
    for dtype in FLOATS:
        info, each = dtypes.finfo(dtypes.BY_NAME[dtype]), draw.but(dtype)
        offset = round(1 / math.sqrt(info.eps))
        yield from rule("large offset", along(each(2, 33, mean=offset), 1))
        yield from rule("wide range", along(each(3, 9, std=100), 1))
    yield from rule("tiny and huge", along(cycle([1000], (100,), "float16"), 0))
    yield from rule("tiny and huge", along(given([[0, -200], [1e-30, 2e-30], [-1e4, -1e4]]), 1))
    for shape, dim in [((LARGE,), 0), ((523, 269), 1), ((523, 269), 0), ((7, 45, 300), 1)]:
        yield from rule("large", along(draw.uniform(shape, 0.99, 1.01), dim))
    yield from rule("large", along(draw.among([-1, 0, 1], LARGE), 0))


def _options(draw: Draw, op: str) -> Cases:
    known = parameters(op)
    if known["dim"].default is not known["dim"].empty:
        yield from with_gradients("all dims", draw, lambda d: [call(d(2, 3, 4)), call(d())])
        yield from rule("all dims", call(draw(0, 2)), call(draw.but(layout="transposed")(5, 7)))
        yield from rule("all dims", call(draw.but("int32")(3, 4)), call(given(_SPECIAL_ROWS[0])))
    if "keepdim" in known:
        yield from with_gradients("keepdim", draw, lambda d: [call(d(2, 3, 4), -2, keepdim=True)])
    if takes(op, "dim", "Ints"):
        several = [(0, 2), (-1, 1), (0, 1, 2), ()]
        yield from with_gradients(
            "several dims", draw, lambda d: [call(d(2, 3, 4), n) for n in several]
        )
        yield from rule("several dims", call(draw.but(layout="channels_last")(3, 9, 5, 7), (2, 3)))
        yield from rule("large", call(draw(9, 33, 19, 21), (0, 2, 3)))
        yield from invalid(call(draw(2, 3), (0, -2)))
    if "dtype" in known:
        for a, b in [("float16", "float32"), ("float32", "float64"), ("int32", "float32")]:
            yield from rule("dtype=", call(draw.but(a)(2, 5), 1, dtype=Named(b)))
        yield from rule("dtype=", call(draw.but("int8")(2, 5), 1, dtype=Named("int8")))
    if "correction" in known:
        options: list[dict[str, Any]] = [{"correction": 0}, {"correction": 2}, {"unbiased": False}]
        yield from with_gradients(
            "options", draw, lambda d: [call(d(2, 5), 1, **o) for o in options]
        )
        yield from rule("options", call(draw(2, 3), 1, correction=5))


@cases("max min")
def _extreme(draw: Draw, op: str) -> Cases:
    yield from along_a_dim(draw, lambda x, dim: call(x, dim).but(ties_along=dim))
    yield from _options(draw, op)
    yield from rule("gradient at kinks and zeros", call(given(_ZEROS_AND_TIES, grad=True)))
    yield from with_gradients("two tensors", draw, lambda draw: [call(draw(2, 3), draw(3))])
    yield from rule("large", *(call(draw(523, 269), dim).but(ties_along=dim) for dim in (0, 1)))


@cases("sort argsort")
def _sort(draw: Draw, op: str) -> Cases:
    yield from along_a_dim(draw, lambda x, dim: call(x, dim).but(ties_along=dim))
    for x in (draw(2, 5), given(_SPECIAL_ROWS), draw.among([0, 1, 2], 3, 67)):
        yield from rule("options", call(x, descending=True).but(ties_along=-1))
        yield from rule("stable", call(x, stable=True), call(x, descending=True, stable=True))
    yield from rule("large", call(draw(3, LONG), stable=True))


@cases("topk")
def _topk(draw: Draw, op: str) -> Cases:
    def top_two(x: Input, dim: int) -> Case:
        return call(x, min(2, x.values.size), dim).but(ties_along=dim)

    yield from along_a_dim(draw, top_two)
    for x in (draw(2, 5), given(_SPECIAL_ROWS)):
        yield from rule("options", call(x, 3, largest=False).but(ties_along=-1))
    yield from rule("options", call(draw(2, 5), 0), call(draw(2, 5), 5))
    yield from rule("large", call(draw(3, LONG), 5))
    yield from invalid(call(draw(3), 4), call(draw(3), -1))


@cases("Tensor.sum_to_size")
def _sum_to_size(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 4), (3, 1)))
    yield from rule("options", call(draw(2, 3), 2, 3), call(draw(2, 3), ()), call(draw(0, 3), 1, 3))
    yield from invalid(call(draw(2, 3), (2,)))
