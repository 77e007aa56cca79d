"""Cases for factorisations. Where several are right, `bounds/factors.py` judges them."""

from __future__ import annotations

import numpy as np

from refflow.oracle.case import Case, Input, Judged, call
from refflow.oracle.cases.inputs import NAN, Draw, cycle, given, index
from refflow.oracle.cases.linalg.matrices import (
    LAPACK_DTYPES,
    definite,
    dominant,
    each_matrix,
    general,
    hermitian,
    made,
    of_rank,
)
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_SINGULAR = [[1, 2], [2, 4]]


def _degenerate(draw: Draw) -> Cases:
    """Yields degenerate matrices, whose factors are far from unique."""
    exchange, jordan = np.eye(3)[::-1], np.eye(3) + np.eye(3, k=1)
    matrices = [np.eye(3), np.zeros((3, 3)), np.ones((3, 3)), exchange, jordan]
    yield from rule("degenerate", *(call(given(each)) for each in matrices))
    yield from rule("degenerate", call(of_rank(draw, 2, 4, 4)))


def _without_gradients(made: Cases) -> Cases:
    return (case for case in made if not case.has_gradient)


@cases("linalg.svd svd", judged=Judged.FACTORS)
def _svd(draw: Draw, op: str) -> Cases:
    reduced = {"full_matrices": False} if op == "linalg.svd" else {}
    yield from each_matrix(draw, general, False, **reduced)
    whole = op == "linalg.svd"
    yield from rule("whole", *(call(draw(*shape), whole) for shape in [(5, 2), (2, 2, 4), (0, 2)]))
    yield from _degenerate(draw)
    yield from invalid(call(cycle([NAN, 1], (3, 3))))


@cases("svd")
def _values_alone(draw: Draw, op: str) -> Cases:
    yield from with_gradients("values alone", draw, lambda d: [call(d(2, 4, 3), compute_uv=False)])


@cases("svd_lowrank pca_lowrank", judged=Judged.FACTORS)
def _low_rank(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(general(draw, 2, 4, 2), 2), LAPACK_DTYPES[:2])
    yield from rule("shapes", call(draw(3, 5)), call(of_rank(draw, 2, 9, 7), 4, niter=1))
    options = {"center": False} if op == "pca_lowrank" else {"M": draw(4, 3)}
    yield from rule("options", call(draw(4, 3), **options), call(draw.but("complex64")(4, 3)))
    if op == "pca_lowrank":
        yield from invalid(call(draw(4, 3), 4), call(draw(4, 3), niter=-1))


@cases("linalg.eigh", judged=Judged.FACTORS)
def _eigh(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, hermitian)
    yield from rule("triangles", *(call(draw.but("complex64")(3, 3), each) for each in "LUux"))
    yield from _degenerate(draw)


@cases("lobpcg", judged=Judged.LAYOUT)
def _lobpcg(draw: Draw, op: str) -> Cases:
    """Yields cases whose values are not judged, since each target has its own tolerance."""
    a, b = definite(draw, 9, 9), definite(draw, 9, 9)
    yield from rule("options", call(a), call(a, 2, b, largest=False), call(a, X=draw(9, 3)))
    yield from rule("batch", call(definite(draw.but("float64"), 2, 6, 6), 2))
    yield from invalid(call(a, 10))


@cases("linalg.eig linalg.eigvals", judged=Judged.FACTORS)
def _eig(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, general)
    yield from _degenerate(draw)
    if op == "linalg.eig":
        yield from invalid(call(cycle([NAN, 1], (3, 3))))


@cases("linalg.qr qr", judged=Judged.FACTORS)
def _qr(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, general, square=False)
    yield from _degenerate(draw)
    for mode in ("complete", "r", "economic") if op == "linalg.qr" else (False,):
        yield from rule(
            "modes", *(call(draw(*shape), mode) for shape in [(2, 4, 2), (2, 4), (2, 0)])
        )
    wide = draw.but("complex128", grad=True)
    yield from rule("gradient, shapes", call(wide(2, 4)), call(wide(4, 2)))


@cases("geqrf", judged=Judged.FACTORS)
def _geqrf(draw: Draw, op: str) -> Cases:
    yield from _without_gradients(each_matrix(draw, general, square=False))
    yield from _degenerate(draw)


@cases("linalg.lu linalg.lu_factor linalg.lu_factor_ex lu Tensor.lu", judged=Judged.FACTORS)
def _lu(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, general, square=False)
    yield from rule("pivots", call(given([[0, 1], [1, 0]])), call(given([[1e-10, 1], [1, 1]])))
    tied = [[2, 1, 0], [-2, 3, 1], [2, 5, 7]]
    yield from with_gradients("equal pivots", draw, lambda d: [call(given(tied, grad=d.grad))])
    yield from rule("singular", call(given([_SINGULAR, [[0, 0], [0, 1]], np.eye(2)])))
    yield from invalid(call(draw(2, 2), pivot=False))
    if op in ("lu", "Tensor.lu"):
        yield from rule("singular", call(given(_SINGULAR), get_infos=True))


@cases("linalg.ldl_factor linalg.ldl_factor_ex", judged=Judged.FACTORS)
def _ldl(draw: Draw, op: str) -> Cases:
    for is_hermitian in (False, True):
        yield from _without_gradients(each_matrix(draw, hermitian, hermitian=is_hermitian))
    yield from rule("pivots", call(given([[0, 1, 2], [1, 0, 3], [2, 3, 0]])))
    yield from rule("singular", call(given(_SINGULAR)))


@cases("linalg.cholesky linalg.cholesky_ex cholesky")
def _cholesky(draw: Draw, op: str) -> Cases:
    yield from each_matrix(draw, definite)
    yield from with_gradients(
        "upper", draw.but("complex128"), lambda d: [call(definite(d, 2, 3, 3), upper=True)]
    )
    yield from rule("triangles", *(call(given([[4, 1], [-1, 3]]), upper=u) for u in (False, True)))
    checked = {"check_errors": True} if op.endswith("_ex") else {}
    for matrix in ([[1, 2], [2, 1]], np.ones((2, 2)), [[1, NAN], [NAN, 1]]):
        yield from invalid(call(given(matrix), **checked))


def _pivots(*shape: int) -> Input:
    """Returns pivots of shape `shape[1:]` that exchange each row with row number `shape[0]`."""
    return given(np.full(shape[1:], shape[0]), "int32")


@cases("lu_unpack")
def _lu_unpack(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 3), _pivots(3, 2, 3)), LAPACK_DTYPES[:4])
    yield from with_gradients(
        "shapes",
        draw,
        lambda d: [call(d(m, n), _pivots(m, min(m, n))) for m, n in [(4, 2), (2, 4)]],
    )
    yield from rule(
        "0-size", call(draw(2, 0), _pivots(2, 0)), call(draw(0, 2, 2), _pivots(2, 0, 2))
    )
    for wanted in [(False, True), (True, False)]:
        yield from rule("options", call(draw(3, 3), _pivots(3, 3), *wanted))
    for wrong in (_pivots(4, 3), _pivots(0, 3), _pivots(3, 2), index(1, 2, 3)):
        yield from invalid(call(draw(3, 3), wrong))


@cases("linalg.lu_solve lu_solve")
def _lu_solve(draw: Draw, op: str) -> Cases:
    def of(LU: Input, pivots: Input, B: Input, **options: bool) -> Case:
        return call(B, LU, pivots) if op == "lu_solve" else call(LU, pivots, B, **options)

    def batch(draw: Draw, *shape: int, **options: bool) -> Case:
        return of(dominant(draw, 2, 3, 3), _pivots(3, 2, 3), draw(*shape), **options)

    yield from varied(draw, lambda draw: batch(draw, 2, 3, 2), LAPACK_DTYPES)
    yield from with_gradients("shapes", draw, lambda d: [batch(d, 3, 1), batch(d, 2, 1, 3, 2)])
    yield from rule("0-size", batch(draw, 3, 0), of(draw(0, 0), _pivots(0, 0), draw(0, 2)))
    sides = [{"left": a, "adjoint": b} for a, b in [(True, True), (False, False), (False, True)]]
    yield from with_gradients(
        "options", draw.but("complex64"), lambda d: [batch(d, 3, 3, **each) for each in sides]
    )
    yield from invalid(batch(draw, 2, 2), of(draw(2, 2), _pivots(3, 2), draw(2, 2)))
    yield from invalid(*(of(draw(2, 2), each, draw(2, 2)) for each in (index(1, 2), _pivots(1, 1))))


@cases("linalg.ldl_solve")
def _ldl_solve(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, pivots: list[int], *shape: int, hermitian: bool = False) -> Case:
        packed = made(draw, (3, 3), lambda a: np.tril(a, -1) / 4 + np.diag([1, -2, 3]))
        return call(packed, given(pivots, "int32"), draw(*shape), hermitian=hermitian)

    yield from _without_gradients(varied(draw, lambda d: of(d, [2, 3, 3], 3, 2), LAPACK_DTYPES))
    for pivots in ([-3, -3, 3], [2, -3, -3]):
        for each in (False, True):
            yield from rule("pivots", of(draw.but("complex64"), pivots, 2, 3, 2, hermitian=each))
    yield from rule("0-size", of(draw, [1, 2, 3], 3, 0))
    yield from invalid(of(draw, [0, 2, 3], 3, 2), of(draw, [1, 2], 3, 2), of(draw, [1, 2, 3], 2, 2))


def _reflections(draw: Draw, k: int, *shape: int) -> tuple[Input, Input]:
    """Returns a matrix of Householder vectors, and the `tau` of the first `k` of them."""
    packed = draw(*shape)
    lengths = 1 + (np.abs(np.tril(packed.values, -1)) ** 2).sum(-2)
    return packed, given(2 / lengths[..., :k], draw.dtype, draw.grad)


@cases("linalg.householder_product orgqr")
def _householder(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(*_reflections(draw, 3, 2, 4, 3)), LAPACK_DTYPES)
    yield from rule("any tau", call(draw.but("complex64")(4, 3), draw.but("complex64")(3)))
    sizes = [(4, 3, 2), (3, 3, 3), (1, 1, 1), (3, 2, 0), (2, 0, 0)]
    yield from with_gradients(
        "shapes", draw, lambda d: [call(*_reflections(d, k, m, n)) for m, n, k in sizes]
    )
    yield from invalid(call(draw(2, 3), draw(2)), call(draw(3, 2), draw(3)))
    yield from invalid(call(draw(2, 3, 2), draw(2)), call(draw(3, 2), draw.but("float64")(2)))


@cases("ormqr")
def _ormqr(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda d: call(*_reflections(d, 2, 2, 3, 2), d(2, 3, 2)), LAPACK_DTYPES)
    sides = [(True, True), (False, False), (False, True)]
    yield from with_gradients(
        "options",
        draw.but("complex64"),
        lambda d: [call(*_reflections(d, 2, 3, 2), d(3, 3), *s) for s in sides],
    )
    yield from rule("0-size", call(draw(3, 0), draw(0), draw(3, 2)))
    yield from invalid(call(draw(3, 2), draw(2), draw(2, 3)), call(draw(3, 2), draw(3), draw(3, 3)))
