"""Order statistics, running extremes, searches, and the scans of logarithms and gradients."""

import math

import pytest
from fast.differential import (
    assert_close,
    assert_exact,
    on_fast,
    random,
    small_integers,
    with_gradients,
)

import refflow

pytestmark = pytest.mark.usefixtures("isa")
DTYPES = [refflow.int8, refflow.int64, refflow.bfloat16, refflow.float32, refflow.float64]


def with_ties(dtype):
    x = small_integers(137, 300, dtype=dtype, low=-40, high=40)
    if dtype.is_floating_point:
        x[5, 7] = x[5, 90] = x[30, 7] = math.nan
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_ties_and_nan_select_the_reference_s_index(dim, dtype):
    x = with_ties(dtype)
    assert_exact(lambda: (x.median(dim), x.nanmedian(dim), x.kthvalue(100, dim), x.mode(dim)))
    assert_exact(lambda: (x.cummax(dim), x.cummin(dim), x.argmax(dim), x.argmin(dim)))


@pytest.mark.parametrize("count", [1, 3, 9])
def test_quantiles_select_or_sort(count):
    x, q = with_ties(refflow.float32), refflow.linspace(0, 1, count)
    assert_exact(lambda: x.nanquantile(q, 1, interpolation="midpoint"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_searches_agree_even_on_unsorted_rows(dtype):
    x = with_ties(dtype)
    for rows in x[:, :77].sort().values, x[:, :77], x[5, :1], x[5].sort().values:
        for right in False, True:
            assert_exact(lambda: refflow.searchsorted(rows, x, right=right))  # noqa: B023
    assert_exact(lambda: (refflow.isin(x, x[5, :20]), refflow.isin(x, x[0, :3], invert=True)))
    assert_exact(lambda: x.unique(return_inverse=True, return_counts=True))


@pytest.mark.parametrize("dtype", [refflow.bool, refflow.uint8, refflow.int32], ids=str)
def test_narrow_integers_are_summed_as_int64(dtype):
    x = small_integers(300, 401, dtype=dtype, low=0, high=200)
    assert_exact(lambda: (x.sum(), x.sum(0), x.t().sum(0, keepdim=True)))


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_scans_and_their_gradients(dim, dtype):
    x = random(131, 300, dtype=dtype)
    near_one = (1 + x / 20).index_fill(dim, refflow.tensor([40, 50]), 0).requires_grad_()
    assert_close(with_gradients(lambda x: x.cumprod(dim)), near_one, roundings=32)
    assert_close(
        with_gradients(lambda x: x.logcumsumexp(dim)), x.clone().requires_grad_(), roundings=64
    )
    x[0, 0], x[9, 3], x[50, 200] = -math.inf, math.inf, math.nan
    assert_close(lambda x: ((30 * x).logcumsumexp(dim), x.nansum(dim)), x)


@pytest.mark.parametrize("scale", [0, 1e-200, 1, 1e200])
def test_a_float64_norm_neither_overflows_nor_underflows(scale):
    x = random(3, 500, dtype=refflow.float64) * scale
    assert_close(lambda x: x.norm(dim=1), x, run=on_fast)
