"""Factorisations, at orders on both sides of each switch between our loops and LAPACK."""

import pytest
from fast.differential import assert_close, on_fast, on_kernels, on_reference, random, tensor_of

import refflow
from refflow import linalg

DTYPES = [refflow.float32, refflow.float64, refflow.complex64, refflow.complex128]
SHAPES = [(300, 1), (300, 3), (7, 16), (5, 17), (3, 33), (2, 101)]
every_case = pytest.mark.parametrize(
    ("dtype", "batch", "order"), [(dtype, *shape) for dtype in DTYPES for shape in SHAPES], ids=str
)


def well_conditioned(batch, order, dtype):
    """The large entries are off the diagonal, so that rows must be exchanged."""
    shift = 4 * order**0.5 * refflow.eye(order, dtype=dtype).roll(1, 0)
    return (random(batch, order, order, dtype=dtype) + shift) / (4 * order**0.5)


@every_case
def test_elimination(dtype, batch, order):
    a, b = well_conditioned(batch, order, dtype), random(batch, order, 5, dtype=dtype)

    def compute(a, b):
        found = linalg.inv(a), linalg.solve(a, b), linalg.solve(a[0], b), linalg.det(a)
        return (
            *found,
            linalg.solve(a, b.mT, left=False),
            *linalg.lu_factor(a),
            linalg.slogdet(a).sign,
        )

    assert_close(compute, a, b, roundings=64)
    assert_close(lambda a: linalg.slogdet(2 * a).logabsdet, a, roundings=64)


@every_case
def test_cholesky_and_triangular_systems(dtype, batch, order):
    a, b = well_conditioned(batch, order, dtype), random(batch, order, order, dtype=dtype)

    def compute(a, b):
        L = linalg.cholesky(a)
        solved = [
            linalg.solve_triangular(a / 4 + b[0] * 0, b, upper=upper, left=left, unitriangular=unit)
            for upper in (False, True)
            for left, unit in ((False, False), (True, False), (True, True))
        ]
        return L, linalg.cholesky(a, upper=True), b.cholesky_solve(L), L.cholesky_inverse(), *solved

    assert_close(compute, a @ a.mH + refflow.eye(order), b, roundings=64)


@every_case
def test_decompositions_multiply_back(dtype, batch, order):
    a = random(min(batch, 9), order + 2, order, dtype=dtype)
    square = a[:, :order]
    hermitian = square + square.mH

    def assert_near(found, wanted):
        limit = 64 * order**0.5 * refflow.finfo(dtype).eps * float(wanted.abs().max())
        refflow.testing.assert_close(found, wanted.to(found.dtype), rtol=0, atol=limit)

    for x in a, a.mT:
        for mode in "reduced", "complete":
            Q, R = on_kernels(linalg.qr, x, mode)
            assert_near(Q @ R.triu(), x)
            assert_near(Q.mH @ Q, refflow.eye(Q.shape[-1]).expand(len(x), -1, -1))
        for full in False, True:
            U, S, Vh = on_kernels(linalg.svd, x, full)
            assert_near(U[..., :order] * S.unsqueeze(-2) @ Vh[..., :order, :], x)
        assert_near(on_kernels(linalg.svdvals, x), S)
        assert_near(on_kernels(refflow.geqrf, x).a.triu()[..., :order, :], R[..., :order, :])
    values, vectors = on_kernels(linalg.eigh, hermitian.triu(), "U")
    assert_near(vectors * values.unsqueeze(-2) @ vectors.mH, hermitian)
    assert_near(on_kernels(linalg.eigvalsh, hermitian.tril()), values)
    values, vectors = on_kernels(linalg.eig, square)
    assert_near(vectors * values.unsqueeze(-2), square.to(vectors.dtype) @ vectors)
    assert_near(on_kernels(linalg.eigvals, square).abs().sort().values, values.abs().sort().values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", [3, 40])
def test_a_singular_matrix_in_a_batch_is_reported_as_by_the_reference(dtype, order):
    a = well_conditioned(4, order, dtype)
    a[2] = refflow.eye(order)
    a[2, :3, :3] = tensor_of([[1, 2, 3], [4, 5, 6], [7, 8, 9]], dtype)
    a[3, :, 1] = 0
    for function in linalg.inv_ex, linalg.lu_factor_ex, linalg.cholesky_ex:
        assert on_fast(function, a).info.tolist() == on_reference(function, a).info.tolist()
    with pytest.raises(linalg.LinAlgError, match="singular"):
        on_fast(linalg.solve, a, a)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64], ids=str)
@pytest.mark.parametrize("p", [1, 2])
def test_distances_come_from_differences(p, dtype):
    x, y = random(2, 131, 150, dtype=dtype), random(77, 150, dtype=dtype)
    assert_close(lambda x, y: refflow.cdist(x, y, p), x, y)
    for scale in 1e-30, 1e30:
        assert_close(lambda x: refflow.cdist(x, x, p), y[:9, :3] * scale)
    assert not on_kernels(refflow.cdist, y, y, p).diagonal().any()


@pytest.mark.parametrize("columns", [1, 2, 5])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("dtype", [refflow.float32, refflow.complex128], ids=str)
def test_a_large_triangle_is_read_where_it_lies(dtype, by_rows, upper, columns):
    a = random(2, 41, 41, dtype=dtype) / 41 + refflow.eye(41)
    a, b = a if by_rows else a.mT, random(2, 41, columns, dtype=dtype, seed=1)
    assert_close(lambda a, b: refflow.linalg.solve_triangular(a, b, upper=upper), a, b)
    assert_close(
        lambda a, b: refflow.linalg.solve_triangular(a, b, upper=upper, left=False), a, b.mT
    )
    assert_close(lambda a, b: refflow.cholesky_solve(b, a, upper), a, b, run=on_fast)
