"""Cases for ops that work element by element. The signature says how many operands there are."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.core.dispatch.op import OPS
from refflow.oracle.case import Case, Input, Judged, call
from refflow.oracle.cases.inputs import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    LARGE,
    NAN,
    NOT_FINITE_OR_ZERO,
    VECTOR_EDGES,
    Draw,
    combinations,
    cycle,
    extremes,
    given,
    limits,
)
from refflow.oracle.cases.rules import (
    PLAIN,
    Cases,
    cases,
    invalid,
    parameters,
    rule,
    takes,
    varied,
    with_gradients,
)

POINTWISE = """
    add sub mul div true_divide floor_divide remainder fmod pow square addcmul
    neg positive abs sign sgn floor ceil trunc round maximum minimum
    reciprocal sqrt rsqrt exp expm1 log log2 log1p sin cos tanh sigmoid erf erfc erfinv
    eq ne lt le gt ge isnan isinf isfinite isclose
    bitwise_and bitwise_or bitwise_xor bitwise_not Tensor.__invert__
    logical_and logical_or logical_xor logical_not
    relu nn.functional.relu nn.functional.gelu
    addcdiv lerp clamp_min clamp_max angle complex polar conj_physical
    tan asin acos atan sinh cosh asinh acosh atanh atan2 hypot deg2rad rad2deg sinc
    exp2 log10 logaddexp logaddexp2 xlogy special.xlog1py special.entr logit
    nan_to_num signbit copysign frexp ldexp nextafter
    nn.functional.softplus nn.functional.logsigmoid
    rsub Tensor.__div__ Tensor.__rdiv__ float_power frac fmax fmin heaviside
    isposinf isneginf isreal bitwise_left_shift bitwise_right_shift gcd lcm
"""

_DOMAINS = {
    (-0.9, 0.9): "asin acos atanh erfinv",
    (0.1, 0.9): "logit special.ndtri",
    (1.2, 4.0): """
        sqrt rsqrt log log2 log10 log1p acosh pow float_power xlogy special.xlog1py special.entr
        lgamma digamma igamma igammac special.zeta
    """,
}
DOMAINS = {OPS[name]: ends for ends, names in _DOMAINS.items() for name in names.split()}
"""The range of the floats in an op's simplest cases. Its other cases also leave the domain."""

PROMOTIONS = [
    ("int64", "float32"),
    ("float32", "float64"),
    ("float16", "float32"),
    ("int32", "float16"),
    ("bfloat16", "float16"),
    ("uint8", "int8"),
    ("int32", "int64"),
    ("bool", "int8"),
    ("float32", "bool"),
    ("float64", "complex64"),
]
_NUMBERS = (2, 0.1, -3, 0.5, True)
_KINKS = (0.0, 1.0, -1.0, 2.0, 0.5)


@cases(POINTWISE, judged=Judged.POINTWISE)
def pointwise(draw: Draw, op: str) -> Cases:
    operands = [name for name, each in parameters(op).items() if each.default is each.empty]
    domain = DOMAINS.get(OPS[op])
    yield from elements(draw, len(operands), domain)
    if len(operands) > 1:
        yield from _broadcasts(draw, len(operands))
    if len(operands) == 2:
        yield from _promotions(draw, *(takes(op, name, "Number") for name in operands))


def within(draw: Draw, domain: tuple[float, float] | None, *shape: int) -> Input:
    return draw.uniform(shape, *domain) if domain and draw.dtype in FLOATS else draw(*shape)


def elements(
    draw: Draw, count: int, domain: tuple[float, float] | None = None, **options: Any
) -> Cases:
    def of(draw: Draw, *shape: int) -> Case:
        return call(*(within(draw, domain, *shape) for _ in range(count)), **options)

    def crossed(values: Any, dtype: str) -> Case:
        if count == 1:  # The values are repeated, to reach both a vectorized loop and its tail.
            return call(cycle(values, (max(2 * len(values), 64) + 3,), dtype), **options)
        return call(*combinations(values, count, dtype), **options)

    yield from varied(draw, lambda draw: of(draw, 2, 3, 2, 2))
    yield from with_gradients("0-d and 0-size", draw, lambda draw: [of(draw), of(draw, 0, 3)])
    yield from rule("0-d and 0-size", of(draw.but("int64")), of(draw.but("int64"), 0))
    yield from rule("0-d and 0-size", call(*[given(0.0)] * count, **options))
    for dtype in FLOATS:
        yield from rule("NaN, infinities and zeros", crossed(NOT_FINITE_OR_ZERO, dtype))
        if count < 3:
            yield from rule("tiny and huge", crossed(extremes(dtype), dtype))
        sweep = [draw.but(dtype).uniform((257,), -end, end) for end in (16, 4, 1)[:count]]
        yield from rule("a range of values", call(*sweep, **options))
    for dtype in COMPLEX:
        tiny = [draw.but(dtype)(9, std=1e-9) for _ in range(count)]
        yield from rule("tiny and huge", call(*tiny, **options))
    yield from rule("ties", crossed([0.5, 1.5, 2.5, -0.5, -1.5, 3.0], "float32"))
    for dtype in INTEGERS:
        yield from rule("integer limits", crossed(limits(dtype), dtype))
    yield from rule("integer zeros", crossed([0, 1, -1], "int64"))
    for dtype in ("int32", "int64"):
        lowest, minus_one = given([np.iinfo(dtype).min], dtype), given([-1], dtype)
        yield from rule("integer limits", call(lowest, *[minus_one] * (count - 1), **options))
    kinks = [given(x.base, grad=True) for x in combinations(_KINKS, count, "float32")]
    yield from rule("gradient at kinks and zeros", call(*kinks, **options))
    wide = [draw.but(grad=True).uniform((65,), -8, 8) for _ in range(count)]
    yield from rule("gradient, a range of values", call(*wide, **options))
    for length in VECTOR_EDGES[1::2]:  # The lengths reach the vectorized loop, its tail, or both.
        yield from rule("vector edges", of(draw, length))
    yield from rule("vector edges", of(draw.but("int32"), 67), of(draw.but(layout="offset"), 3, 35))
    yield from rule("large", of(draw, LARGE))


def _broadcasts(draw: Draw, count: int) -> Cases:
    def of(draw: Draw, first: tuple[int, ...], other: tuple[int, ...]) -> Case:
        return call(draw(*first), *(draw(*other) for _ in range(count - 1)))

    pairs = [((2, 3), (3,)), ((3, 1), (1, 4)), ((), (5,)), ((2, 1, 3), ()), ((0, 1), (1, 3))]
    yield from with_gradients("broadcast", draw, lambda draw: [of(draw, *each) for each in pairs])
    yield from rule("broadcast", of(draw, (3, 35), (3, 1)), of(draw, (35,), (3, 35)))
    mixed = [draw.but(layout="transposed")(5, 9), *(draw(5, 9) for _ in range(count - 1))]
    yield from rule("mixed layouts", call(*mixed), call(*reversed(mixed)))
    yield from invalid(of(draw, (2, 3), (2,)), of(draw, (0,), (2,)))


def _promotions(draw: Draw, first_may_be_number: bool, second_may_be_number: bool) -> Cases:
    for a, b in PROMOTIONS:
        yield from rule("promotion", call(draw.but(a)(3), draw.but(b)(3)))
    for a, b in PROMOTIONS[:7]:
        yield from rule("promotion with 0-d", call(draw.but(a)(3), draw.but(b)()))
    yield from rule("promotion with 0-d", call(draw.but("float64")(), draw(3)))
    leaves = draw.but(grad=True)
    yield from rule("gradient, promotion", call(leaves(3), leaves.but("float64")(3)))
    if second_may_be_number:
        for dtype in ("float32", "float16", "int32", "bool"):
            numbers = _NUMBERS if dtype in ("float32", "int32") else _NUMBERS[:2]
            yield from rule("Python numbers", *(call(draw.but(dtype)(5), n) for n in numbers))
        yield from rule("Python numbers", call(given([0.1, 0.3, 3.7]), 0.1), call(draw(3), 1j))
        special = cycle(NOT_FINITE_OR_ZERO, (7,))
        yield from rule("Python numbers", *(call(special, n) for n in (0, 0.5, -1, NAN)))
        yield from rule("gradient, Python numbers", *(call(leaves(5), n) for n in (0, 2, -1.5)))
    if first_may_be_number:
        yield from rule("Python numbers", call(2, draw(5)), call(2.5, draw.but("int32")(5)))
        yield from rule("gradient, Python numbers", call(2.5, leaves(5)))


@cases("div", judged=Judged.POINTWISE)
def _rounding_modes(draw: Draw, op: str) -> Cases:
    yield from elements(draw, 2, rounding_mode="trunc")
    yield from elements(draw, 2, rounding_mode="floor")
    yield from invalid(call(draw(2), draw(2), rounding_mode="ceil"))


@cases("nn.functional.gelu", judged=Judged.POINTWISE)
def _approximation(draw: Draw, op: str) -> Cases:
    yield from elements(draw, 1, approximate="tanh")
    yield from invalid(call(draw(2), approximate="erf"))


@cases("add sub rsub", judged=Judged.POINTWISE)
def _alpha(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(3, 19), draw(3, 19), alpha=3))
    yield from with_gradients("options", draw, lambda draw: [call(draw(5), draw(5), alpha=-0.1)])
    yield from rule("large", call(draw(LARGE), draw(LARGE), alpha=-0.1))
    yield from invalid(call(draw.but("int64")(2), draw.but("int64")(2), alpha=0.5))


@cases("addcmul addcdiv", judged=Judged.POINTWISE)
def _value(draw: Draw, op: str) -> Cases:
    yield from with_gradients("options", draw, lambda d: [call(d(5), d(5), d(5), value=-0.1)])


@cases("round", judged=Judged.POINTWISE)
def _decimals(draw: Draw, op: str) -> Cases:
    for decimals in (1, 3, -1):
        for dtype in ("float32", "float64", "float16", "int64"):
            yield from rule("options", call(draw.but(dtype)(9, std=30), decimals=decimals))
    yield from rule("ties", call(given([0.25, 0.35, 0.45, -2.55]), decimals=1))


@cases("abs_")
def _only_in_place(draw: Draw, op: str) -> Cases:
    return varied(draw, lambda draw: call(draw(2, 3)))


@cases("Tensor.float_power_")
def _power_in_place(draw: Draw, op: str) -> Cases:
    x = draw.but("float64").uniform((2, 3), 0.5, 2)
    yield from rule(PLAIN, call(x, 1.5), call(x, draw(3)), call(draw.but("complex128")(3), 2))
    yield from invalid(call(draw(3), 2), call(x, 1j))


@cases("lerp", judged=Judged.POINTWISE)
def _weight(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3), draw(2, 3), 0.3))
    yield from rule("Python numbers", *(call(draw(5), draw(5), w) for w in (0, 1, -2.5, 1j)))
    yield from rule("promotion with 0-d", call(draw(3), draw(3), draw.but("float64")()))
    wide = draw.but("float64")(3)
    yield from invalid(call(draw(3), wide, 0.5), call(draw(3), draw(3), wide))


@cases("nan_to_num")
def _replacements(draw: Draw, op: str) -> Cases:
    for dtype in (*FLOATS, "complex64"):
        x = cycle(NOT_FINITE_OR_ZERO, (7,), dtype)
        yield from rule("options", call(x, 2.0, 3.0, -0.1), call(x, None, neginf=-1e6))
    yield from rule("gradient at kinks and zeros", call(given(NOT_FINITE_OR_ZERO, grad=True)))


@cases("logit", judged=Judged.POINTWISE)
def _eps(draw: Draw, op: str) -> Cases:
    odds = [-1, 0, 0.05, 0.25, 0.4, 0.75, 0.95, 1, 2]
    for eps in (0.25, 1e-6, 0.0, 0.6, -1.0):
        yield from rule("options", call(given([*odds, NAN]), eps))
        yield from rule("gradient, options", call(given(odds, grad=True), eps))


@cases("ldexp", judged=Judged.POINTWISE)
def _whole_exponents(draw: Draw, op: str) -> Cases:
    for dtype in FLOATS:
        x = given([1e-30, 3.0, -1e30, 0.0], dtype)
        yield from rule("tiny and huge", call(x, given([150, -9, -170, 5000], "int32")))
    yield from rule("gradient, promotion", call(draw.but(grad=True)(5), draw.but("int32")(5)))


@cases("nn.functional.relu")
def _inplace_flag(draw: Draw, op: str) -> Cases:
    return rule("options", call(draw(2, 3), inplace=True))


@cases("relu", judged=Judged.POINTWISE)
def _backward_kernel(draw: Draw, op: str) -> Cases:
    return rule("gradient, large", call(draw.but(grad=True)(LARGE)))


@cases("isclose allclose equal")
def _closeness(draw: Draw, op: str) -> Cases:
    x = given([1.0, 100.0, 0.0, float("inf")])
    for y in ([1.0, 100.0, -0.0, float("inf")], [1.000001, 100.0005, 1e-9, float("inf")]):
        yield from rule(PLAIN, call(x, given(y)))
    yield from rule("NaN, infinities and zeros", call(given([NAN]), given([NAN])))
    yield from rule("0-d and 0-size", call(draw(0), draw(0)), call(given(2.0), given([2.0])))
    yield from rule("promotion", call(given([1, 2], "int64"), given([1.0, 2.0])))
    yield from invalid(call(draw(2), draw(3)))
    if op != "equal":
        yield from rule("options", call(given([NAN]), given([NAN]), equal_nan=True))
        for a, b in ([1.0, 2.0], [2.0, 1.0]):  # Only `other` scales the tolerance.
            yield from rule("options", call(given([a]), given([b]), rtol=0.6, atol=0.0))
        yield from invalid(call(draw(2), draw(2), rtol=-1.0))


@cases("clamp", judged=Judged.POINTWISE)
def _clamp(draw: Draw, op: str) -> Cases:
    yield from elements(draw, 3)
    yield from _broadcasts(draw, 3)
    yield from varied(draw, lambda draw: call(draw(3, 19), 1, 2))
    ranges: list[dict[str, float]] = [{"min": -0.5}, {"max": 0.5}, {"min": 1, "max": -1}]
    yield from with_gradients("options", draw, lambda d: [call(d(9), **each) for each in ranges])
    special = cycle(NOT_FINITE_OR_ZERO, (35,))
    yield from rule("NaN, infinities and zeros", call(special, -0.5, 0.5), call(special, NAN, 1))
    yield from rule("gradient at kinks and zeros", call(given(_KINKS, grad=True), 0, 1))
    yield from rule("promotion", call(draw.but("int64")(5), -0.5, 2.5))
    yield from invalid(call(draw(2)))


@cases("where Tensor.where masked_fill")
def _choice(draw: Draw, op: str) -> Cases:
    def choose(mask: Any, x: Any, y: Any) -> Case:
        return call(mask, x, y) if op == "where" else call(x, mask, y)

    def of(draw: Draw, *shape: int) -> Case:
        return choose(draw.mask(*shape), draw(*shape), 3 if op == "masked_fill" else draw(*shape))

    yield from varied(draw, lambda draw: of(draw, 2, 3, 2, 3))
    yield from with_gradients("0-d and 0-size", draw, lambda draw: [of(draw), of(draw, 0, 2)])
    yield from with_gradients("broadcast", draw, lambda d: [choose(d.mask(3), d(2, 3), d())])
    special = cycle(NOT_FINITE_OR_ZERO, (35,))
    yield from rule("NaN, infinities and zeros", choose(draw.mask(35), special, -float("inf")))
    yield from rule("Python numbers", choose(draw.mask(4), draw.but("int32")(4), 2.5))
    if op != "masked_fill":
        for a, b in PROMOTIONS:
            yield from rule("promotion", choose(draw.mask(3), draw.but(a)(3), draw.but(b)(3)))
    if op == "where":
        yield from rule("options", call(draw.mask(2, 3)), call(draw.mask(3), 1, 2.5))
    yield from rule("vector edges", of(draw, 67))
    yield from rule("large", of(draw, LARGE))
    yield from invalid(choose(draw(2), draw(2), 1), choose(draw.mask(3), draw(2), 1))
