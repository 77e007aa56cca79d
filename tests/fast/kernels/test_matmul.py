import itertools
import math

import pytest
from fast.differential import assert_exact, small_integers

import refflow
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")

# (rows, depth, columns)
SIZES = [
    (1, 1, 1),
    (1, 5000, 1),
    (1, 700, 300),
    (5, 61, 1100),
    (300, 4200, 2),
    (97, 1, 83),
    (7, 19, 33),
    (11, 1200, 49),
    (101, 601, 196),
    (53, 40, 1111),
    (200, 300, 253),
]


def stored_in_every_way(rows, columns, seed):
    yield small_integers(rows, columns, seed=seed)
    yield small_integers(columns, rows, seed=seed).t()
    yield small_integers(rows + 1, 2 * columns, seed=seed)[1:, ::2]
    yield small_integers(1, columns, seed=seed).expand(rows, columns)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_products_of_any_strides_agree(rows, depth, columns):
    lefts, rights = stored_in_every_way(rows, depth, 1), stored_in_every_way(depth, columns, 2)
    for a, b in itertools.product(lefts, rights):
        assert_exact(refflow.matmul, a, b)


def test_every_ragged_edge_agrees():
    a, b = small_integers(13, 37), small_integers(37, 70)
    for columns in range(1, 70):
        assert_exact(refflow.matmul, a[: 1 + columns % 13], b[:, :columns])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40, 30, 20), (40, 20, 50)),
        ((3, 1, 9, 20), (4, 20, 18)),
        ((5, 6, 9, 20), (20, 18)),
        ((5, 1, 20), (20, 18)),
        ((9, 20), (5, 20, 18)),
        ((20,), (5, 20, 18)),
    ],
)
def test_batches_broadcast(left, right):
    a, b = small_integers(*left), small_integers(*right)
    assert_exact(refflow.matmul, a, b)
    assert_exact(refflow.matmul, small_integers(*left[::-1]).permute(*range(a.ndim)[::-1]), b)


@pytest.mark.parametrize("batch", [(), (1,), (3,), (20,), (2, 7), (500,)])
@pytest.mark.parametrize("dtype", [refflow.bfloat16, refflow.float32], ids=str)
def test_linear_agrees_with_a_bias_and_without(batch, dtype):
    x, weight = small_integers(*batch, 650, dtype=dtype), small_integers(131, 650, dtype=dtype)
    bias = small_integers(262, dtype=dtype)
    for each in (None, bias[:131], bias[::2]):
        assert_exact(F.linear, x, weight, each)


def test_nan_and_infinity_reach_only_their_own_row_and_column():
    a, b = small_integers(20, 45, low=1), small_integers(45, 35, low=1)
    a[4, 0], a[9, 44], b[44, 34], b[0, 0] = math.nan, math.inf, math.inf, -math.inf
    assert_exact(refflow.matmul, a, b)
