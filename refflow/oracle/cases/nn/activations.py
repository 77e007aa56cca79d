"""Cases for the activation functions, beyond `relu`, `gelu` and `softmax`."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Judged, call
from refflow.oracle.cases.inputs import NOT_FINITE_OR_ZERO, Draw, given
from refflow.oracle.cases.pointwise.elementwise import pointwise
from refflow.oracle.cases.reductions.sums import along_a_dim
from refflow.oracle.cases.rules import (
    PLAIN,
    Cases,
    cases,
    invalid,
    parameters,
    rule,
    varied,
    with_gradients,
)

_KINKS = (-3, -1, -0.5, 0, 0.5, 1, 3, 6)

_OPTIONS: dict[str, list[tuple[Any, ...]]] = {
    "elu": [(0.3,), (-2.0,)],
    "celu": [(0.3,), (-2.0,), (0.0,)],
    "selu": [()],
    "silu": [()],
    "mish": [()],
    "softplus": [(3, 1.5), (-0.5,)],
    "leaky_relu": [(0.2,), (3.0,)],
    "rrelu": [(0.1, 0.7), (0.5, 0.25)],
    "hardtanh": [(-0.5, 3), (1, 1), (1, -1)],
    "relu6": [()],
    "hardsigmoid": [()],
    "hardswish": [()],
    "hardshrink": [(1.0,), (0.0,), (-1.0,)],
    "softshrink": [(1.0,), (0.0,), (-1.0,)],
    "threshold": [(0.5, -2), (-1, 0.1)],
}
"""The arguments after the input, by an activation's name in any of its spellings."""


def _functional(names: str) -> str:
    return " ".join(f"nn.functional.{name}" for name in names.split())


_ONE_FOR_EACH_FUNCTION = "celu selu rrelu hardshrink " + _functional(
    "elu silu mish leaky_relu hardtanh relu6 hardsigmoid hardswish softshrink"
)
_OTHER_SPELLINGS = "celu_ selu_ rrelu_ threshold_ " + _functional(
    "celu selu rrelu threshold elu_ leaky_relu_ hardtanh_"
)

cases(f"{_ONE_FOR_EACH_FUNCTION} {_functional('softsign tanhshrink')}", judged=Judged.POINTWISE)(
    pointwise
)


def _options_of(op: str) -> list[tuple[Any, ...]]:
    return _OPTIONS[op.rpartition(".")[2].removesuffix("_")]


@cases(f"{_OTHER_SPELLINGS} threshold", judged=Judged.POINTWISE)
def _spelling(draw: Draw, op: str) -> Cases:
    options = _options_of(op)[0]
    if op.endswith("_"):
        return rule(PLAIN, call(draw(2, 3), *options), call(draw.but("float64")(), *options))
    return varied(draw, lambda draw: call(draw(2, 3), *options))


@cases(
    f"{_ONE_FOR_EACH_FUNCTION} {_OTHER_SPELLINGS} threshold nn.functional.softplus",
    judged=Judged.POINTWISE,
)
def _options(draw: Draw, op: str) -> Cases:
    for options in _options_of(op):
        yield from rule("options", call(draw(9, std=3), *options))
        yield from rule("options", call(draw.but("int64")(9), *options))
        yield from rule("NaN, infinities and zeros", call(given(NOT_FINITE_OR_ZERO), *options))
        if not op.endswith("_"):
            yield from rule("gradient at kinks and zeros", call(given(_KINKS, grad=True), *options))
    if "inplace" in parameters(op):
        for x in (draw(2, 3), draw.but("float16", "transposed")(2, 3), draw.but(grad=True)(2)):
            yield from rule("options", call(x, *_options_of(op)[0], inplace=True))


@cases("rrelu nn.functional.rrelu", judged=Judged.SEEDED)
def _random_slopes(draw: Draw, op: str) -> Cases:
    yield from with_gradients(
        "training", draw, lambda d: [call(x, training=True) for x in (d(3, 7), d(), d(0, 2))]
    )
    yield from rule("training", call(draw.but("float64", "transposed")(3, 7), 0.2, 0.9, True))


@cases("prelu")
def _prelu(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 2, 2), draw(3)))
    shapes = [((), ()), ((), (1,)), ((4,), (1,)), ((2, 3), ()), ((0, 3), (3,))]
    yield from with_gradients("shapes", draw, lambda d: [call(d(*x), d(*w)) for x, w in shapes])
    yield from rule("NaN, infinities and zeros", call(given(NOT_FINITE_OR_ZERO), given([0.25])))
    yield from rule(
        "gradient at kinks and zeros", call(*(given(v, grad=True) for v in (_KINKS, 2)))
    )
    yield from invalid(call(draw(2, 3), draw(2)), call(draw(3), draw(3)))
    yield from invalid(call(draw(2, 3), draw(1, 3)), call(draw(3), draw.but("float64")(1)))


@cases("nn.functional.glu")
def _glu(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 4, 2, 2), 1))
    yield from with_gradients("each dim", draw, lambda d: [call(d(2, 3, 6)), call(d(2, 3), 0)])
    yield from rule("0-d and 0-size", call(draw(0, 2)), call(draw(2, 0)))
    yield from rule("wide range", call(draw(9, 4, std=40)))
    yield from invalid(call(draw()), call(draw(2, 3)), call(draw(2), 1))


@cases("nn.functional.softmin")
def _softmin(draw: Draw, op: str) -> Cases:
    yield from along_a_dim(draw, call)
    yield from rule("all dims", call(draw(2, 3)), call(draw(2, 3, 4)))


@cases("nn.functional.gumbel_softmax", judged=Judged.SEEDED)
def _gumbel(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call(draw(2, 5)), call(draw.but("float64", "transposed")(3, 4)))
    yield from with_gradients(
        "options", draw, lambda d: [call(d(3, 4), 0.5, dim=0), call(d(3, 4), hard=True)]
    )
    yield from rule("0-d and 0-size", call(draw()), call(draw(), hard=True), call(draw(0, 2)))
    yield from invalid(call(draw(2, 3), dim=2), call(draw.but("int64")(3)))
