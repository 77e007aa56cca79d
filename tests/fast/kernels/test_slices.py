"""Calls whose staged copies would be large run in slices, with the results of a whole call."""

import pytest
from fast.differential import assert_same, on_kernels, small_integers, with_gradients

import refflow
import refflow.nn.functional as F

IMAGES = {"batch": (5, 8, 150, 131), "one image": (1, 132, 77, 79)}


def in_two_dtypes(function, *shapes, order=None):
    """Holds bfloat16, which is sliced, to contiguous float32, which is not staged at all."""
    narrow = [small_integers(*shape, dtype=refflow.bfloat16) for shape in shapes]
    wide = [x.float().requires_grad_() for x in narrow]
    if order:
        narrow[0] = narrow[0].contiguous(memory_format=order)
    found = on_kernels(with_gradients(function), *[x.requires_grad_() for x in narrow])
    for actual, expected in zip(found, on_kernels(with_gradients(function), *wide), strict=True):
        limit = 2**-7 * expected.abs().max().item()
        refflow.testing.assert_close(actual.float(), expected, rtol=0, atol=limit)


@pytest.mark.parametrize("order", [None, refflow.channels_last])
@pytest.mark.parametrize("shape", IMAGES.values(), ids=IMAGES)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.group_norm(x, 4, w, b),
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    ],
    ids=["group_norm", "batch_norm"],
)
def test_norms_over_channels(function, shape, order):
    in_two_dtypes(function, shape, shape[1:2], shape[1:2], order=order)


@pytest.mark.parametrize("order", [None, refflow.channels_last])
@pytest.mark.parametrize("shape", IMAGES.values(), ids=IMAGES)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: F.unfold(x, 2, stride=2),
        lambda x: F.pad(x, (2, 3, 1, 4), "reflect"),
    ],
    ids=["max_pool", "avg_pool", "unfold", "pad"],
)
def test_windows(function, shape, order):
    in_two_dtypes(function, shape, order=order)


@pytest.mark.parametrize("shape", [(2003, 401), (1, 2003, 401)])
def test_norms_over_the_last_dim(shape):
    in_two_dtypes(lambda x, w, b: F.layer_norm(x, [401], w, b), shape, [401], [401])
    in_two_dtypes(lambda x, w: F.rms_norm(x, [401], w), shape, [401])


def test_convolution_and_attention():
    in_two_dtypes(lambda x, w: F.conv2d(x, w, padding=1), IMAGES["batch"], (8, 8, 3, 3))
    in_two_dtypes(lambda x, w: F.conv2d(x, w, groups=8), IMAGES["batch"], (8, 1, 3, 3))
    in_two_dtypes(F.scaled_dot_product_attention, *[(3, 140, 41, 32)] * 3)
    in_two_dtypes(F.scaled_dot_product_attention, (1, 420, 41, 32), *[(1, 1, 41, 32)] * 2)


@pytest.mark.parametrize("dim", [0, 1])
def test_lines(dim):
    x = small_integers(1203, 1001, dtype=refflow.bfloat16)
    for function in refflow.softmax, refflow.cumsum, refflow.var, refflow.logsumexp:
        found, expected = on_kernels(function, x, dim), on_kernels(function, x.float(), dim)
        assert_same(found, expected.bfloat16())
    assert_same(on_kernels(refflow.argsort, x, dim), on_kernels(refflow.argsort, x.float(), dim))
    assert_same(on_kernels(refflow.cumsum, x > 0, dim), (x > 0).long().cumsum(dim))


def test_searching():
    x, edges = small_integers(1203, 1001, dtype=refflow.int8), refflow.tensor([-2, 0, 1]).char()
    assert_same(on_kernels(refflow.isin, x, edges), refflow.isin(x.int(), edges.int()))
    assert_same(on_kernels(refflow.bucketize, x, edges), refflow.bucketize(x.int(), edges.int()))
