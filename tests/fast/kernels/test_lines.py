"""Sorting, searching, scans and joins, whose results are exact."""

import numpy as np
import pytest
from fast.differential import assert_exact, on_reference, small_integers, tensor_of
from fast.kernels.test_pointwise import REALS, extremes

import refflow
from refflow.ops.reductions.sorting import _topk_indices

pytestmark = pytest.mark.usefixtures("isa")

LINES = [
    ((70, 1), 1),
    ((900, 7), 1),
    ((40, 96), 1),
    ((40, 1001), 1),
    ((300, 131), 0),
    ((3, 99, 5), 1),
]


def leading(x, k, dim, descending):
    return _topk_indices(x, k=min(k, x.shape[dim]), dim=dim, descending=descending)


def orders(x, dim):
    sorts = [x.argsort(dim, descending) for descending in (False, True)]
    tops = [leading(x, k, dim, descending=k != 5) for k in (1, 5, 30)]
    numbers = x.byte() if x.dtype is refflow.bool else x
    return *sorts, *tops, numbers.argmax(dim), numbers.argmin(dim, keepdim=True), numbers.argmax()


@pytest.mark.parametrize(("shape", "dim"), LINES)
def test_ties_keep_their_order(shape, dim):
    x = small_integers(*shape, low=-200, high=200)
    assert_exact(orders, x, dim)
    assert_exact(orders, x.transpose(0, 1), int(dim == 0))


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("length", [20, 700])
def test_extreme_values_are_ordered_with_nan_last_and_both_zeros_equal(dtype, length):
    pool = extremes(dtype)[1]
    picks = refflow.from_numpy(np.random.default_rng(0).integers(0, len(pool), (9, length)))
    x = on_reference(lambda: pool[picks])
    assert_exact(orders, x, 1)
    assert_exact(orders, x, 0)


def test_a_line_that_only_gets_better_still_gives_its_best():
    assert_exact(orders, tensor_of(np.arange(3000), refflow.float32), 0)


@pytest.mark.parametrize(
    "dtype", [refflow.int8, refflow.int64, refflow.float32, refflow.float64], ids=str
)
@pytest.mark.parametrize(("shape", "dim"), LINES)
def test_scans_of_whole_numbers_are_exact(shape, dim, dtype):
    x = small_integers(*shape, dtype=dtype)
    signs = on_reference(lambda: (x >= 0).to(dtype) * 2 - 1)
    assert_exact(lambda: (x.cumsum(dim, dtype=dtype), signs.cumprod(dim), x.clone().cumsum_(dim)))


@pytest.mark.parametrize("dtype", [refflow.int64, refflow.float32], ids=str)
def test_counting_is_shared_among_threads(dtype):
    assert_exact(lambda: refflow.arange(100_003, dtype=dtype))


@pytest.mark.parametrize(
    "dtype", [refflow.bool, refflow.float16, refflow.float32, refflow.float64], ids=str
)
def test_joins_flips_and_transposes_move_every_element(dtype):
    x, y = small_integers(3, 131, 131, dtype=dtype), small_integers(131, 131, 3, dtype=dtype)
    parts = [x, y.permute(2, 0, 1), x.mT, x[:1].expand(3, -1, -1)]
    assert_exact(lambda: [refflow.cat(parts, dim) for dim in range(3)])
    assert_exact(lambda: [refflow.stack(x.unbind(1), dim) for dim in (0, 2)])
    assert_exact(lambda: [each.flip(dims) for each in parts for dims in ([0], [2], [0, 1, 2])])
    assert_exact(lambda: [each.contiguous() for each in (*parts, x.permute(1, 2, 0))])


def test_a_join_too_large_for_the_cache_moves_every_byte_whatever_its_alignment():
    x = small_integers(3, 1_500_001, dtype=refflow.int8, high=100)
    assert_exact(refflow.cat, [x, x[:, 7:]], 1)
