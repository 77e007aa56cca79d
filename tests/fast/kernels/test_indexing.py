import math

import pytest
from fast.differential import Guarded, assert_exact, small_integers, values

import refflow
from refflow.core.dispatch.backend import using
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")

DTYPES = [
    "bool",
    "uint8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]


def indices(*shape, size, lowest=0):
    return small_integers(*shape, dtype=refflow.int64, low=lowest, high=size - 1, seed=size)


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("dim", [0, 1])
def test_every_dtype_is_read_and_written_by_index(name, dim):
    dtype = getattr(refflow, name)
    x, src = (small_integers(37, 37, dtype=dtype, seed=seed) for seed in (0, 1))
    row, each = indices(37, size=37), indices(30, 35, size=37)
    assert_exact(x.index_select, dim, row)
    assert_exact(x.index_add, dim, row, src)
    assert_exact(x.index_copy, dim, row, src)
    assert_exact(x.gather, dim, each)
    assert_exact(x.scatter, dim, each, src)
    assert_exact(x.scatter_add, dim, each, src)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_threads_keep_the_last_write_in_any_layout(dim, order):
    x, src = (small_integers(20, 21, 300, seed=seed).permute(order) for seed in (0, 1))
    row, each = indices(x.shape[dim], size=9), indices(20, 21, 300, size=9).permute(order)
    assert_exact(x.index_select, dim, row)
    assert_exact(x.gather, dim, each)
    assert_exact(x.index_copy, dim, row, src)
    assert_exact(lambda: x.clone().index_add_(dim, row, src))
    assert_exact(lambda: x.clone().scatter_(dim, each, src))
    assert_exact(x.scatter_add, dim, each, src)
    assert_exact(x.scatter_reduce, dim, each, src, "amax")
    assert_exact(x.scatter_reduce, dim, each, src, "amin")


def test_several_indices_broadcast_and_may_be_negative():
    x = small_integers(5, 6, 7, 9).transpose(0, 3)
    rows, columns = indices(40, 1, size=6, lowest=-6), indices(50, size=7, lowest=-7)
    src = small_integers(9, 50, 40, 5).transpose(1, 2)
    assert_exact(lambda: x[:, rows, columns])
    assert_exact(lambda: x[rows, :, columns])
    for accumulate in (False, True):
        assert_exact(x.index_put, [None, rows, columns], src, accumulate)
        assert_exact(x.index_put, [None, rows, columns], small_integers(50, 1), accumulate)


def test_an_embeddings_gradient_adds_up_repeated_rows():
    weight, tokens = small_integers(50, 200).requires_grad_(), indices(8, 90, size=50)
    grad = small_integers(8, 90, 200)
    assert_exact(lambda: refflow.autograd.grad(F.embedding(tokens, weight), weight, grad))


@pytest.mark.parametrize("bad", [7, -8, 2**63 - 1, -(2**63)])
def test_a_bad_index_raises_before_anything_is_written(bad):
    x, index = small_integers(7), indices(70000, size=7)
    src, before = small_integers(70000), values(x).copy()
    index[-1] = bad
    for error, write in [
        (IndexError, lambda: x.index_put_([index], src)),
        (IndexError, lambda: refflow.index_select(x, 0, index, out=src)),
        (RuntimeError, lambda: x.scatter_add_(0, index, src)),
        (RuntimeError, lambda: F.one_hot(index, 7)),
        (IndexError, lambda: F.nll_loss(x.expand(70000, 7), index)),
    ]:
        with pytest.raises(error, match=f"{bad} is out of range"), using(Guarded()):
            write()
    assert (values(x) == before).all()
    assert (values(src) == values(small_integers(70000))).all()


@pytest.mark.parametrize("shape", [(100_000,), (300, 333), (70, 3, 200, 2)])
def test_masks_agree(shape):
    x = small_integers(*shape)
    assert_exact(x.nonzero)
    assert_exact(x.transpose(0, -1).nonzero)
    assert_exact(lambda: x[x > 2])


def test_one_hot_agrees():
    assert_exact(F.one_hot, indices(300, 200, size=5).t(), 6)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_class_loss_and_its_gradient_agree(reduction, weighted):
    logs, target = small_integers(70, 1100).t(), indices(1100, size=69)
    target[1024:], logs[1050] = 69, math.inf  # the weights that count add up to a power of two
    weight = refflow.full((70,), 0.5) if weighted else None
    logs.requires_grad_()

    def with_gradient():
        loss = F.nll_loss(logs, target, weight, ignore_index=69, reduction=reduction)
        return loss, refflow.autograd.grad(loss, logs, small_integers(*loss.shape, low=1))

    assert_exact(with_gradient)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_one_value_fills_whole_slices(reduce):
    x, index = small_integers(9, 70), small_integers(40, 1, dtype=refflow.int64, low=0, high=7)
    source = small_integers(40, 1, seed=1).expand(40, 70)
    assert_exact(
        lambda: x.scatter_reduce(0, index.expand(40, 70), source, reduce, include_self=False)
    )
