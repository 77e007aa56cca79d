"""The reduction template, where results are exact."""

from math import inf, nan

import numpy as np
import pytest
from cuda_backend.exact import assert_as_reference, whole

import refflow

pytestmark = pytest.mark.usefixtures("gpu")

# Between them: teams along x and along y, of one and of many, in one launch and in two.
SHAPES = [
    ((), None),
    ((1,), 0),
    ((5,), None),
    ((70_001,), None),
    ((3, 20_001), 1),
    ((20_001, 3), 0),
    ((300, 70), 0),
    ((300, 70), 1),
    ((9001, 2), 1),
    ((2, 9001), 0),
    ((5, 1, 33, 7), 2),
]


@pytest.mark.parametrize("name", ["sum", "argmax"])
@pytest.mark.parametrize(("shape", "dim"), SHAPES, ids=str)
def test_every_term_is_taken_once_and_the_first_tie_wins(name, shape, dim):
    x = whole(*shape, low=-200, high=200)
    assert_as_reference(lambda x: getattr(x, name)(dim), x)


LAYOUTS = {
    "several dims": lambda x: x.sum((0, 2)),
    "keepdim": lambda x: x.sum((1, 3), keepdim=True),
    "permuted": lambda x: x.permute(3, 0, 2, 1).sum(2),
    "sliced": lambda x: x[1:, ::2, :, 1::2].sum((0, 3)),
    "expanded": lambda x: x[:, :1].expand(4, 9, 6, 7).sum((1, 2)),
    "to a size": lambda x: x.sum_to_size(5, 1, 7),
    "of nothing": lambda x: x[:, :0].sum(1),
    "mean of nothing": lambda x: x[:, :0].mean(1),
    "product of nothing": lambda x: x[:0].prod(),
    "position in row-major order": lambda x: x.permute(3, 1, 0, 2).argmax(),
}


@pytest.mark.parametrize("function", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_reduced(function, device):
    assert_as_reference(function, whole(4, 5, 6, 7), device=device)


def test_long_sum_is_shared_out_and_gives_the_same_bits_each_time(traffic):
    x = refflow.tensor(np.random.default_rng(0).random(100_000, np.float32), device="cuda")
    assert x.sum().item() == x.sum().item()
    assert traffic["launches"] == 2


@pytest.mark.parametrize("dtype", [refflow.float16, refflow.bfloat16], ids=str)
def test_16_bit_floats_are_summed_in_float32(dtype):
    assert_as_reference(lambda x: x.mean(0), refflow.full((4096, 2), 1000, dtype=dtype))


@pytest.mark.parametrize("name", ["amax", "amin", "argmax", "argmin"])
def test_extremes_pass_nan_on_and_see_the_limits(name):
    rows = [[1, nan, 5, nan], [-inf] * 4, [inf] * 4, [2, 7, 7, 2]]
    assert_as_reference(lambda x: getattr(x, name)(1), refflow.tensor(rows))


@pytest.mark.parametrize("dtype", [refflow.bool, refflow.uint8, refflow.int64], ids=str)
@pytest.mark.parametrize("name", ["amax", "amin"])
def test_extremes_of_integers_see_the_limits(name, dtype):
    limits = (
        (0, 1) if dtype is refflow.bool else (refflow.iinfo(dtype).min, refflow.iinfo(dtype).max)
    )
    x = refflow.tensor([[limit] * 3 for limit in limits], dtype=dtype)
    assert_as_reference(lambda x: getattr(x, name)(1), x)


@pytest.mark.parametrize("name", ["any", "all"])
def test_truth_of_rows(name):
    assert_as_reference(
        lambda x: getattr(x, name)(1), whole(40, 3, dtype=refflow.bool, low=0, high=2)
    )


def test_integer_product_wraps():
    assert_as_reference(lambda x: x.prod(1), whole(3, 50, dtype=refflow.int64, low=1, high=9))
