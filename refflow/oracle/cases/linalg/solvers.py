"""Cases for the functions of a matrix that have one right value: solutions, determinants, norms."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.oracle.case import Case, Input, Named, call
from refflow.oracle.cases.inputs import INF, NAN, Draw, Shape, cycle, given
from refflow.oracle.cases.linalg.matrices import (
    LAPACK_DTYPES,
    cholesky_factor,
    dominant,
    each_matrix,
    general,
    hermitian,
    hilbert,
    made,
    of_rank,
)
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_SINGULAR = [[1, 2], [2, 4]]
_ORDERS = ("fro", "nuc", 1, -1, 2, -2, INF, -INF)


@cases("linalg.inv linalg.inv_ex inverse")
def _inverse(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, general)
    yield from rule("gradient, 0-size", call(draw.but(grad=True)(0, 0)))
    for dtype in ("float32", "float64"):
        yield from rule("well conditioned", call(dominant(draw.but(dtype), 5, 5)))
    yield from rule("pivots", call(given([[0, 1], [1, 0]])), call(given([[1e-10, 1], [1, 1]])))
    yield from rule("tiny and huge", call(draw(3, 3, std=1e-20)), call(draw(3, 3, std=1e20)))
    yield from rule("large", call(draw(67, 67)))
    checked = {"check_errors": True} if op.endswith("_ex") else {}
    yield from invalid(call(given(_SINGULAR), **checked), call(given(np.zeros((2, 2))), **checked))


@cases("det slogdet logdet")
def _determinant(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, dominant)
    yield from with_gradients("signs", draw, lambda d: [call(d(5, 3, 3)), call(d(0, 0))])
    yield from rule("singular", call(given([_SINGULAR, np.zeros((2, 2))])))
    yield from rule("NaN, infinities and zeros", call(given([[NAN, 1], [1, 1]])))
    if op == "det":
        yield from rule("gradient, singular", call(given(_SINGULAR, grad=True)))
    else:
        yield from rule("tiny and huge", call(draw(4, 4, std=1e-20)), call(draw(4, 4, std=1e20)))


@cases("linalg.svdvals linalg.pinv pinverse linalg.cond")
def _of_any_shape(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, general, square=False)


@cases("linalg.eigvalsh")
def _eigvalsh(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, hermitian)
    yield from rule("triangles", *(call(draw(3, 3), each) for each in "LU"))


@cases("linalg.matrix_rank")
def _rank(draw: Draw, op: str) -> Cases:
    yield from (case for case in each_matrix(draw, general, False) if not case.has_gradient)


@cases("linalg.matrix_rank linalg.pinv")
def _tolerances(draw: Draw, op: str) -> Cases:
    spread = given(np.diag([8, -2, 0.5, 1e-9]))
    yield from rule("tolerances", call(spread), call(spread, 0.75), call(spread, rtol=0.0))
    yield from rule("tolerances", call(spread, atol=1.0), call(spread, atol=0.1, rtol=0.5))
    yield from rule("tolerances", call(draw(2, 3, 3), atol=given([0.01, 100])))
    yield from rule("rank deficient", call(given(np.zeros((2, 3)))))
    yield from rule("rank deficient", call(of_rank(draw, 2, 4, 5), rtol=1e-4))
    yield from rule("triangles", call(draw.but("complex64")(3, 3), hermitian=True))
    yield from invalid(call(draw(2, 3), hermitian=True), call(spread, atol=given(1j, "complex64")))
    if op == "linalg.pinv":
        deficient = of_rank(draw.but(grad=True), 2, 4, 3)
        yield from rule("gradient, rank deficient", call(deficient, rtol=1e-4))


@cases("linalg.lstsq")
def _least_squares(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, a: Shape, b: Shape, **options: Any) -> Case:
        return call(general(draw, *a), draw(*b), **options)

    yield from varied(draw, lambda d: of(d, (2, 4, 2), (2, 4, 2), driver="gelsd"), LAPACK_DTYPES)
    pairs = [((5, 3), (5, 2)), ((2, 4), (2,)), ((1, 4, 2), (3, 4, 2)), ((2, 3, 3), (2, 3))]
    for driver in ("gels", "gelsy", "gelss", None):
        yield from rule("drivers", *(of(draw, a, b, driver=driver) for a, b in pairs))
    yield from rule("gradient, shapes", *(of(draw.but(grad=True), a, b) for a, b in pairs))
    deficient = of_rank(draw, 2, 5, 3)
    yield from rule("rank deficient", call(deficient, draw(5, 2), 1e-4, driver="gelsd"))
    yield from rule("0-size", call(draw(0, 3), draw(0, 2)), call(draw(0, 3, 2), draw(0, 3, 1)))
    yield from invalid(of(draw, (4, 2), (3, 2)), of(draw, (2, 4, 2), (4,)))
    yield from invalid(of(draw, (4, 2), (4,), driver="best"))


@cases("linalg.solve linalg.solve_ex linalg.solve_triangular triangular_solve cholesky_solve")
def _system(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, a: Shape, b: Shape, **options: bool) -> Case:
        if op == "linalg.solve_triangular":
            options = {"upper": True} | options
        if op == "cholesky_solve":
            return call(draw(*b), cholesky_factor(draw, *a, **options), **options)
        A, B = dominant(draw, *a), draw(*b)
        return call(B, A, **options) if op == "triangular_solve" else call(A, B, **options)

    yield from varied(draw, lambda draw: of(draw, (2, 3, 3), (2, 3, 2)), LAPACK_DTYPES)
    pairs = [((2, 1, 3, 3), (2, 3, 1)), ((1, 1), (1, 2)), ((3, 3), (3,)), ((2, 3, 3), (2, 3))]
    pairs += [((0, 0), (0, 2)), ((3, 3), (3, 0)), ((0, 2, 2), (2, 1))]
    yield from with_gradients("shapes", draw, lambda d: [of(d, a, b) for a, b in pairs])
    flags = {
        "linalg.solve_triangular": [{"upper": False}, {"left": False}, {"unitriangular": True}],
        "triangular_solve": [{"upper": False}, {"transpose": True}, {"unitriangular": True}],
        "cholesky_solve": [{"upper": True}],
    }.get(op, [{"left": False}])
    yield from with_gradients(
        "options", draw.but("complex128"), lambda d: [of(d, (3, 3), (3, 3), **f) for f in flags]
    )
    yield from rule("large", of(draw, (67, 67), (67, 5)))
    yield from invalid(of(draw, (3, 3), (2, 2)), of(draw, (2, 3, 3), (3, 3, 1)))
    if op == "linalg.solve":
        yield from rule("ill conditioned", call(hilbert(4, "float32"), draw(4)))
        yield from rule("pivots", call(given([[1e-10, 1], [1, 1]]), draw(2)))
        yield from invalid(call(given(_SINGULAR), draw(2)), call(draw(2, 3), draw(2)))
        yield from invalid(
            call(draw(2, 2), draw.but("float64")(2)), of(draw, (2, 2), (2,), left=False)
        )


@cases("cholesky_inverse")
def _cholesky_inverse(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(cholesky_factor(draw, 2, 3, 3)), LAPACK_DTYPES)
    yield from with_gradients(
        "upper", draw.but("complex64"), lambda d: [call(cholesky_factor(d, 3, 3, upper=True), True)]
    )
    yield from rule("triangles", call(dominant(draw, 3, 3)))
    yield from rule("0-size", call(draw(0, 0)), call(draw(0, 2, 2)))
    yield from invalid(call(given([[1, 0], [1, 0]])), call(draw(2, 3)))


@cases("linalg.tensorinv")
def _tensorinv(draw: Draw, op: str) -> Cases:
    def invertible(draw: Draw, *shape: int) -> Input:
        return made(draw, shape, lambda a: a / 8 + np.eye(4).reshape(shape))

    yield from varied(draw, lambda draw: call(invertible(draw, 2, 2, 4)), LAPACK_DTYPES)
    yield from rule("shapes", call(invertible(draw, 4, 2, 2), 1), call(draw(0, 2, 0)))
    yield from invalid(call(draw(2, 2), 0), call(draw(2, 3, 4)), call(cycle([0], (2, 2)), 1))


@cases("linalg.tensorsolve")
def _tensorsolve(draw: Draw, op: str) -> Cases:
    def of(draw: Draw) -> Case:
        return call(made(draw, (4, 2, 2), lambda a: a / 8 + np.eye(4).reshape(a.shape)), draw(4))

    yield from varied(draw, of, LAPACK_DTYPES)
    yield from with_gradients("dims", draw, lambda d: [call(d(2, 6, 3), d(6), (2, 0))])
    yield from invalid(call(draw(2, 3), draw(2)), call(draw(2, 2), draw(3)))


@cases("matrix_exp")
def _matrix_exp(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 3)), LAPACK_DTYPES)
    shapes = [(1, 1), (7, 7), (0, 0), (0, 2, 2)]
    yield from with_gradients("shapes", draw, lambda d: [call(d(*shape)) for shape in shapes])
    yield from rule("scales", *(call(draw(2, 3, 3, std=each)) for each in (0.0, 1e-3, 0.1, 8.0)))
    yield from rule("NaN, infinities and zeros", call(given([[NAN, 0], [0, 1]])))
    yield from invalid(call(draw(2, 3)), call(draw(3)))


@cases("matrix_power")
def _matrix_power(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 3), 3))
    yield from with_gradients(
        "powers", draw, lambda d: [call(dominant(d, 2, 3, 3), n) for n in (0, 1, 2, 6, -1, -5)]
    )
    yield from rule("0-size", call(draw(0, 0), 2), call(draw(0, 2, 2), -1))
    yield from invalid(call(draw(2, 3), 2), call(draw(3), 2), call(given(_SINGULAR), -1))


@cases("linalg.vander vander")
def _vander(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(4)))
    yield from rule("columns", *(call(draw(3), N=n) for n in (5, 2, 1, 0, -1)))
    yield from rule("shapes", *(call(draw(*shape), N=3) for shape in [(2, 2), (), (0,)]))
    yield from rule("gradient, zeros", call(given([0, 2, -1], grad=True)))
    if op == "vander":
        yield from rule("columns", call(draw(3), 4, True))


@cases("linalg.matrix_norm linalg.norm norm")
def _matrix_norm(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(3, 4), "nuc"), LAPACK_DTYPES)
    yield from with_gradients(
        "matrix orders", draw, lambda d: [call(d(3, 2, 4), p, (2, 0), p == 1) for p in _ORDERS]
    )
    for shape in [(3, 4), (0, 3), (3, 0)]:
        yield from rule("shapes", *(call(draw(*shape), p) for p in _ORDERS))
    yield from rule("dtype=", call(draw(2, 3), 1, dtype=Named("float64")))
    yield from rule("dtypes", *(call(draw.but("float16")(2, 3), p) for p in ("fro", 1, 2)))
    yield from invalid(call(draw(3), "nuc"), call(draw(2, 2), "max"), call(draw(2, 2), 3, (0, 1)))
    yield from invalid(call(draw(2, 2, 2), "fro", (0, 1, 2)), call(draw(2, 2), "nuc", (0, 0)))


@cases("linalg.cond")
def _cond(draw: Draw, op: str) -> Cases:
    yield from with_gradients(
        "orders", draw, lambda d: [call(general(d, 2, 3, 3), p) for p in _ORDERS]
    )
    yield from rule("singular", *(call(given(_SINGULAR), p) for p in ("fro", 1, -INF)))
    yield from invalid(call(draw(2, 3), 1), call(draw(2, 2), 3))
