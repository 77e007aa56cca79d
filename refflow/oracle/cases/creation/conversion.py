"""Cases for copies and casts."""

from __future__ import annotations

from refflow.core.tensor.dtypes import BY_METHOD
from refflow.oracle.case import Named, call
from refflow.oracle.cases.inputs import (
    DTYPES,
    FLOATS,
    INTEGERS,
    LARGE,
    NOT_FINITE_OR_ZERO,
    Draw,
    cycle,
    extremes,
    given,
    limits,
)
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients
from refflow.oracle.cases.shape.views import SOME_DTYPES

_FORMATS = [Named("contiguous_format"), Named("channels_last"), Named("preserve_format")]

# Halfway between two neighbours in float16, in bfloat16, and between two integers.
_TIES = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 0.5, 1.5, -0.5, -2.5, 0.999]


@cases(" ".join(f"Tensor.{method}" for method in BY_METHOD))
def _cast(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 2, 3, std=5)))
    yield from rule("0-d and 0-size", call(draw()), call(draw(0, 2)))
    for dtype in FLOATS:
        yield from rule("NaN, infinities and zeros", call(cycle(NOT_FINITE_OR_ZERO, (35,), dtype)))
        yield from rule("tiny and huge", call(given(extremes(dtype), dtype)))
    for dtype in INTEGERS:
        yield from rule("integer limits", call(cycle(limits(dtype), (35,), dtype)))
    yield from rule("ties", call(cycle(_TIES, (35,))))
    yield from rule("large", call(draw(LARGE, std=30)))


@cases("clone Tensor.contiguous Tensor.cpu")
def _copy(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 2, 3)))
    yield from with_gradients("0-d and 0-size", draw, lambda d: [call(d()), call(d(0, 2))])
    for layout in (None, "channels_last", "strided"):
        x = draw.but(layout=layout)(2, 9, 3, 5)
        yield from rule("memory_format=", *(call(x, memory_format=each) for each in _FORMATS))
    for dtype in ("float32", "float16", "int64", "bool"):
        yield from rule("large", call(draw.but(dtype, "transposed")(523, 269)))
    yield from invalid(call(draw(2, 3), memory_format=Named("channels_last")))


@cases("Tensor.to")
def _to(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 2, 2), Named("float64")))
    yield from rule("dtypes", *(call(draw(5, std=9), dtype=Named(each)) for each in DTYPES))
    yield from rule("options", call(draw(3), "cpu"), call(draw(3), draw.but("int32")(1)))
    yield from rule("options", call(draw(3), Named("float32"), copy=True))
    yield from rule("memory_format=", *(call(draw(2, 3, 2, 2), memory_format=f) for f in _FORMATS))
    yield from invalid(call(draw(3), "nowhere"))


@cases("Tensor.type_as")
def _type_as(draw: Draw, op: str) -> Cases:
    other = draw.but("float16")(1)
    yield from varied(draw, lambda draw: call(draw(2, 3), other), SOME_DTYPES)


@cases("Tensor.cuda")
def _cuda(draw: Draw, op: str) -> Cases:
    """Yields only invalid moves, since whether a valid one succeeds depends on the machine."""
    return invalid(call(draw(2), "cpu"))


@cases("Tensor.copy_")
def _copy_into(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda each: call(draw(2, 3, 2, 2), each(2, 3, 2, 2)))
    for layout in ("transposed", "strided", "offset", "expanded"):
        yield from rule(layout, call(draw.but(layout=layout)(3, 19), draw(3, 19)))
    yield from rule(
        "dtypes", *(call(draw.but(each)(5), draw.uniform((5,), 0, 9)) for each in DTYPES)
    )
    yield from rule("broadcast", call(draw(2, 3), draw(3)), call(draw(2, 3), draw()))
    yield from rule("0-d and 0-size", call(draw(), draw()), call(draw(0, 2), draw(2)))
    yield from invalid(call(draw(3), draw(2, 3)), call(draw.but(grad=True)(3), draw(3)))


@cases("fill fill_ zero_")
def _fill(draw: Draw, op: str) -> Cases:
    value = [] if op == "zero_" else [3]
    yield from varied(draw, lambda draw: call(draw(2, 3, 2, 3), *value))
    yield from rule("0-d and 0-size", call(draw(), *value), call(draw(0, 2), *value))
    yield from rule("large", call(draw(LARGE), *value))
    if value:
        yield from rule("Python numbers", call(draw(3), 0.1), call(draw.but("int32")(3), -2.7))
        yield from invalid(call(draw.but("int8")(3), 300), call(draw(3), draw(2)))
