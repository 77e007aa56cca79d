"""Cases for the special functions."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Case, Judged, call
from refflow.oracle.cases.inputs import NOT_FINITE_OR_ZERO, Draw, cycle, extremes, given
from refflow.oracle.cases.pointwise.elementwise import pointwise, within
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = ("float32", "float64", "float16", "int64", "bool", "complex64")
_WIDE = ("float32", "float64")


def _in_special(names: str) -> str:
    return " ".join(f"special.{name}" for name in names.split())


cases(
    "lgamma digamma i0 " + _in_special("i0e i1 i1e erfcx ndtr log_ndtr ndtri zeta"),
    judged=Judged.POINTWISE,
)(pointwise)


@cases("igamma igammac", judged=Judged.POINTWISE)
def _incomplete(draw: Draw, op: str) -> Cases:
    yield from pointwise(draw, op)
    yield from _by_the_second(draw)


@cases("special.zeta", judged=Judged.POINTWISE)
def _zeta(draw: Draw, op: str) -> Cases:
    yield from _by_the_second(draw)
    yield from rule("below zero", call(given([[2], [3], [2.5]]), given([-0.25, -7.5, -30.1, -2])))


def _by_the_second(draw: Draw) -> Cases:
    """Yields gradient cases for an op whose first operand has no gradient."""
    for dtype in _WIDE:
        fixed, leaf = draw.but(dtype), draw.but(dtype, grad=True)
        yield from rule("gradient", call(fixed.uniform((5,), 1.2, 4), leaf.uniform((2, 5), 0.5, 6)))


@cases(
    _in_special("""
        airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0
        modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
        scaled_modified_bessel_k0 scaled_modified_bessel_k1
    """),
    judged=Judged.POINTWISE,
)
def _bessel(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(within(draw, (0.2, 9), 2, 3, 2)), _DTYPES)
    yield from rule("0-d and 0-size", call(draw()), call(draw(0, 3)))
    for dtype in _WIDE:
        yield from rule("NaN, infinities and zeros", call(given(NOT_FINITE_OR_ZERO, dtype)))
        yield from rule("tiny and huge", call(given(extremes(dtype), dtype)))
        yield from rule("a range of values", call(draw.but(dtype).uniform((129,), -30, 30)))


@cases("polygamma Tensor.polygamma mvlgamma", judged=Judged.POINTWISE)
def _of_an_order(draw: Draw, op: str) -> Cases:
    def of(x: Any, order: int) -> Case:
        return call(order, x) if op == "polygamma" else call(x, order)

    yield from varied(draw, lambda draw: of(within(draw, (1.2, 4), 2, 3, 2), 2))
    yield from with_gradients("0-d and 0-size", draw, lambda d: [of(d(), 2), of(d(0, 3), 2)])
    for order in (1, 3, 4):
        for dtype in _WIDE:
            yield from rule("a range of values", of(draw.but(dtype).uniform((65,), -9, 30), order))
        yield from rule("NaN, infinities and zeros", of(cycle(NOT_FINITE_OR_ZERO, (7,)), order))
    yield from invalid(of(draw(3), 0), of(draw(3), -1))


@cases(
    _in_special("""
        chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w
        shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u
        shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w
        hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p
    """),
    judged=Judged.POINTWISE,
)
def _polynomial(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3), draw.among([0, 1, 2, 3], 2, 3)), _DTYPES)
    yield from rule("0-d and 0-size", call(draw(), 2), call(draw(0, 3), draw(3)))
    yield from rule("Python numbers", call(draw(5), 3), call(0.3, draw.indices(5, 4)))
    degrees = given([[-1], [-0.5], [0], [1], [2.7], [5], [12]])
    yield from rule("NaN, infinities and zeros", call(given(NOT_FINITE_OR_ZERO), degrees))
    for dtype in _WIDE:
        yield from rule("a range of values", call(draw.but(dtype).uniform((33,), -2, 2), degrees))
    if "chebyshev" in op:
        x = given([-1, -0.7, 0, 0.1, 0.9, 1, 1.001], "float64")
        yield from rule("high degree", call(x, given([[256], [257], [1000]], "int64")))
    yield from invalid(call(draw(2), draw(3)))
