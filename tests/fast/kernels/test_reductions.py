import math

import numpy as np
import pytest
from fast.differential import assert_exact, on_kernels, small_integers, tensor_of

import refflow

pytestmark = pytest.mark.usefixtures("isa")

# Each takes a function that makes a tensor of a given shape, and gives an operand and its dims.
ARRANGEMENTS = {
    "0-d": lambda make: (make(), None),
    "short": lambda make: (make(5), 0),
    "in parts": lambda make: (make(200_003), 0),
    "rows": lambda make: (make(700, 131), 1),
    "long rows": lambda make: (make(3, 70_001), 1),
    "short rows": lambda make: (make(30_001, 3), 1),
    "columns": lambda make: (make(131, 700), 0),
    "long columns": lambda make: (make(9001, 20), 0),
    "few columns": lambda make: (make(30_001, 3), 0),
    "channels": lambda make: (make(9, 33, 15, 15), (0, 2, 3)),
    "middle": lambda make: (make(17, 40, 300), 1),
    "alternate": lambda make: (make(4, 5, 6, 7, 8), (1, 3)),
    "size 1": lambda make: (make(50, 1, 9), 1),
    "permuted": lambda make: (make(40, 50, 60).permute(2, 0, 1), 1),
    "stepped": lambda make: (make(90, 4100)[::2, 1::2], 1),
    "expanded": lambda make: (make(1, 50).expand(900, 50), 0),
}


@pytest.mark.parametrize("dtype", [refflow.float16, refflow.float32, refflow.int64], ids=str)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_any_dims_and_strides_give_the_reference_s_result(arrangement, dtype):
    x, dims = ARRANGEMENTS[arrangement](
        lambda *shape: small_integers(*shape, dtype=dtype, low=-99, high=99)
    )
    assert_exact(lambda: (x.sum(dims), x.sum(dims, keepdim=True), (x < 99).all(dims)))
    assert_exact(lambda: (x.amax(dims), x.amin(dims), (x == 99).any(dims)))
    if dtype.is_floating_point:
        assert_exact(lambda: x.mean(dims))


@pytest.mark.parametrize("dtype", [refflow.int8, refflow.int16, refflow.int32], ids=str)
def test_small_integers_wrap_and_reach_their_limits(dtype):
    info = refflow.iinfo(dtype)
    x = tensor_of([[info.min] * 40, [info.max] * 40], dtype)
    assert_exact(lambda: (x.sum(1, dtype=dtype), x.prod(1, dtype=dtype), x.amax(1), x.amin(1)))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64, refflow.int64], ids=str)
def test_products_agree(dtype, dim):
    factors = np.random.default_rng(0).choice([-2, -1, 1, 1, 1, 2], (70, 90))
    assert_exact(tensor_of(factors, dtype).prod, dim)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("odd_one", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_are_noticed_in_every_position(odd_one, dim):
    x = tensor_of(np.where(np.eye(77), odd_one, 1), refflow.float32)
    assert_exact(lambda: (x.sum(dim), x.prod(dim), x.amax(dim), x.amin(dim)))


def test_a_broadcast_is_undone_over_missing_dims_and_dims_of_size_1():
    assert_exact(small_integers(3, 4, 1, 5, 6).sum_to_size, 4, 1, 1, 6)


@pytest.mark.parametrize("columns", [1, 16])
def test_a_long_float32_sum_is_rounded_only_once(columns):
    x = refflow.full((1 << 18, columns), 0.1)
    assert on_kernels(x.sum, 0).tolist() == [float(np.float32(0.1)) * (1 << 18)] * columns
