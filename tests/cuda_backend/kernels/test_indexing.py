"""Kernels that follow indices, sort and scan, at sizes and in dtypes that edge cases lack."""

from math import nan

import pytest
from cuda_backend.exact import assert_as_reference, whole

import refflow
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")

WRITES = {
    "scatter": lambda x, index, values: x.scatter(0, index, values),
    "put in place": lambda x, index, values: x.index_put_((index[:, 0],), values),
    "put by two indices": lambda x, index, values: x.t().index_put((index, index.flip(0)), values),
    "scatter_add": lambda x, index, values: x.scatter_add(0, index, values),
    "index_add": lambda x, index, values: x.index_add_(0, index[:, 0], values),
    "amax": lambda x, index, values: x.scatter_reduce(0, index, values, "amax"),
}


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float16], ids=str)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_duplicates_are_all_added_or_the_last_wins(write, dtype):
    index = whole(700, 7, dtype=refflow.int64, low=0, high=7)
    assert_as_reference(write, whole(7, 7, dtype=dtype), index, whole(700, 7, dtype=dtype, seed=1))


@pytest.mark.parametrize("dtype", [refflow.bool, refflow.int8, refflow.int64], ids=str)
def test_integers_are_added_in_their_own_arithmetic(dtype):
    index, values = whole(400, dtype=refflow.int64, low=0, high=3), whole(400, low=0, high=9)
    assert_as_reference(WRITES["scatter_add"], whole(4, dtype=dtype), index, values.to(dtype))


def test_subnormals_are_added():
    values = refflow.full((9,), 2.0**-140)
    assert_as_reference(WRITES["scatter_add"], values[:2], refflow.ones(9).long(), values)


OUTSIDE = {
    "index_read": (IndexError, lambda x, index: x[index]),
    "index_write": (IndexError, lambda x, index: x.index_put_((index,), x[0].clone())),
    "gather": (RuntimeError, lambda x, index: x.gather(0, index[None])),
    "scatter_add": (RuntimeError, lambda x, index: x.scatter_add_(0, index[None], x.clone())),
    "one_hot": (RuntimeError, lambda x, index: F.one_hot(index, 2)),
    "nll_loss": (IndexError, lambda x, index: F.nll_loss(x, index)),
}


@pytest.mark.parametrize("bad", [2, -3, 2**40])
@pytest.mark.parametrize("name", OUTSIDE)
def test_index_out_of_range_raises_once_and_names_its_op(name, bad):
    error, function = OUTSIDE[name]
    x = refflow.ones(2, 2, device="cuda")
    function(x, refflow.tensor([0, bad], device="cuda"))
    with pytest.raises(error, match=f"{name}: .* {bad} is out of"):
        refflow.cuda.synchronize()
    assert refflow.ones(3, device="cuda").sum().item() == 3


def test_in_the_exact_mode_a_cpu_tensors_bad_index_raises_at_once():
    with refflow.set_backend("cuda", exact_rng=True), pytest.raises(IndexError, match="index 2"):
        refflow.ones(2, 2).index_select(0, refflow.tensor([0, 2]))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("shape", "dim"), [((65,), 0), ((3, 1000), 1), ((257, 5), 0)], ids=str)
def test_long_sort_is_stable_and_puts_nan_highest(shape, dim, descending):
    x = whole(*shape, low=-30, high=30)
    x = x.where(x != 7, nan)
    assert_as_reference(lambda x: x.argsort(dim, descending, stable=True), x)


def test_rows_are_ordered_by_all_their_columns():
    assert_as_reference(lambda x: x.unique(dim=0), whole(300, 3, low=0, high=4))


SCANS = [((20_001,), 0), ((3, 700), 1), ((700, 40), 0), ((9001, 3), 0), ((900, 2), 1)]


@pytest.mark.parametrize(("shape", "dim"), SCANS, ids=str)
def test_scan_carries_its_total_across_tiles_and_parts(shape, dim):
    assert_as_reference(lambda x: x.cumsum(dim), whole(*shape))
    assert_as_reference(lambda x: x.cummax(dim).indices, whole(*shape, high=300))


def test_nonzero_is_in_row_major_order_whatever_the_layout():
    assert_as_reference(lambda x: x.permute(2, 0, 1).nonzero(), whole(30, 20, 17, low=0, high=2))


def test_bags_take_their_first_largest_row():
    def pooled(weight, indices, offsets):
        return F.embedding_bag(indices, weight, offsets, mode="max", padding_idx=2)

    indices = whole(50, dtype=refflow.int64, low=0, high=9)
    assert_as_reference(pooled, whole(9, 4), indices, refflow.tensor([0, 0, 3, 40]))
