"""What the oracle's cases cannot say: failures that are reported, orders of work, and extremes."""

import math

import pytest
from twins import as_in_torch

import refflow as rf
from refflow import linalg


@as_in_torch
def test_the_ex_forms_say_where_each_matrix_fails(torch):
    a = torch.tensor([[[1.0, 0], [0, 1]], [[1, 2], [2, 4]], [[0, 0], [0, 1]], [[1, 2], [2, 1]]])
    checked = [torch.linalg.cholesky_ex, torch.linalg.inv_ex, torch.linalg.lu_factor_ex]
    return [each(a).info for each in checked], torch.linalg.solve_ex(a, a).info


def test_an_error_names_the_matrix_of_the_batch():
    a = rf.stack([rf.eye(2), -rf.eye(2)])
    with pytest.raises(linalg.LinAlgError, match=r"matrix \(1,\) of the batch is not positive"):
        linalg.cholesky(a)


@pytest.mark.parametrize("pivots", [[4, 2, 3], [1, 2, -3], [-2, 2, 3], [-9, -9, 3]])
def test_pivots_that_point_outside_the_matrix_are_refused(pivots):
    given = rf.eye(3), rf.tensor(pivots, dtype=rf.int32), rf.ones(3, 1)
    for solve in (linalg.ldl_solve, linalg.lu_solve):
        with pytest.raises(RuntimeError, match="pivot"):
            solve(*given)


def test_a_chain_never_makes_a_product_that_a_better_order_avoids():
    n = 2**20  # from the left, the first product would take four terabytes
    column, row = rf.ones(n, 1), rf.ones(1, n)
    assert (linalg.multi_dot([column, row, column]) == n).all()
    assert (rf.einsum("ij,jk,kl->il", column, row, column) == n).all()
    assert rf.einsum("i,j,i,j->", *[rf.ones(n)] * 4).item() == n * n


@pytest.mark.parametrize("exponent", [1000, -1060])
def test_a_norm_holds_where_its_squares_leave_float64(exponent):
    x = rf.tensor([math.ldexp(3, exponent), math.ldexp(-4, exponent)], dtype=rf.float64)
    assert linalg.vector_norm(x).item() == math.ldexp(5, exponent)


def test_the_determinant_of_whole_pivots_is_exact():
    assert linalg.det(rf.tensor([[0, 2], [4, 0]], dtype=rf.float64)).item() == -8


def test_an_infinity_spoils_the_singular_values_of_its_own_matrix_alone():
    values = linalg.svdvals(rf.stack([rf.full((3, 3), math.inf), rf.eye(3)]))
    assert values[0].isnan().all() and values[1].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "name", ["svd", "eig", "eigh", "qr", "lu", "ldl_factor", "cholesky_ex", "inv_ex", "slogdet"]
)
def test_factors_on_meta_have_the_layouts_of_real_ones(name):
    real, meta = (getattr(linalg, name)(rf.eye(3, device=each)) for each in ("cpu", "meta"))
    for ours, theirs in zip(real, meta, strict=True):
        assert theirs.is_meta
        assert (ours.shape, ours.stride(), ours.dtype) == (
            theirs.shape,
            theirs.stride(),
            theirs.dtype,
        )
