"""Grid sampling, CTC, bags of embeddings, adaptive max pooling, and images of integers."""

import math

import pytest
from fast.differential import (
    assert_close,
    assert_exact,
    assert_same,
    on_fast,
    on_reference,
    random,
    small_integers,
    with_gradients,
)

import refflow
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")
both_precisions = pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64], ids=str)


@both_precisions
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [False, True])
def test_grid_sampling(aligned, padding, dtype):
    x = random(2, 11, 9, 6, dtype=dtype).requires_grad_()
    grid = (small_integers(2, 21, 17, 2, dtype=dtype, low=-200, high=200) / 64).requires_grad_()
    sample = with_gradients(lambda x, grid: F.grid_sample(x, grid, "bilinear", padding, aligned))
    assert_close(sample, x, grid)


@both_precisions
def test_ctc_with_repeats_short_inputs_and_impossible_targets(dtype):
    scores = random(30, 6, 5, dtype=dtype).requires_grad_()
    targets = small_integers(6, 12, dtype=refflow.int64, low=1, high=4)
    lengths = [30, 25, 3, 0, 30, 1], [12, 7, 9, 0, 0, 1]

    def loss(x):
        return F.ctc_loss(x.log_softmax(2), targets, *lengths, 0, "none", zero_infinity=True)

    assert_close(with_gradients(loss), scores, roundings=128, run=on_fast)


@both_precisions
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_embeddings(mode, dtype):
    weight = small_integers(50, 70, dtype=dtype).requires_grad_()
    indices = small_integers(900, dtype=refflow.int64, low=0, high=49)
    offsets = refflow.tensor([0, 0, 1, 400, 400, 890])
    scales = [random(900, dtype=dtype).requires_grad_()] if mode == "sum" else []

    def pool(weight, scales=None):
        return F.embedding_bag(
            indices, weight, offsets, mode=mode, per_sample_weights=scales, padding_idx=3
        )

    assert_close(with_gradients(pool), weight, *scales, run=on_fast)


@both_precisions
@pytest.mark.parametrize("size", [1, 2, (3, 4), (7, 40)])
def test_adaptive_max_pooling_breaks_ties_as_the_reference_does(size, dtype):
    x = small_integers(2, 3, 10, 38, dtype=dtype)
    x[0, 0], x[1, 1, 3, 5], x[1, 1, 4, 2] = -math.inf, math.nan, math.nan
    assert_exact(F.adaptive_max_pool2d, x, size, True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(5, 7), (90, 131)])
@pytest.mark.parametrize("format", [refflow.contiguous_format, refflow.channels_last], ids=str)
def test_uint8_images_are_resized_exactly(format, size, mode):
    x = small_integers(2, 3, 41, 70, dtype=refflow.uint8, low=0, high=255)
    x = x.contiguous(memory_format=format)
    assert_exact(lambda: [F.interpolate(x, size, mode=mode, antialias=on) for on in (False, True)])
    assert_exact(F.max_pool2d, x, 3)


@pytest.mark.parametrize("high", [100, 2**40])
@pytest.mark.parametrize("dtype", [refflow.uint8, refflow.int32, refflow.int64], ids=str)
def test_integer_products_wrap_exactly(dtype, high):
    x, w = (small_integers(n, 30, 9, 9, dtype=dtype, low=0, high=high) for n in (2, 5))
    assert_exact(lambda: (x.flatten(1) @ w.flatten(1).t(), x @ w[0], x.flatten() @ x.flatten()))
    assert_same(on_fast(F.conv2d, x, w, None, 1, 2), on_reference(F.conv2d, x, w, None, 1, 2))


@pytest.mark.parametrize("dtype", [refflow.float16, refflow.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 3, 8, 9, 50])
def test_large_16_bit_weights_are_widened_as_they_are_read(rows, dtype):
    x, w = small_integers(rows, 301, dtype=dtype), small_integers(203, 301, dtype=dtype)
    bias, columns = small_integers(203, dtype=dtype), w.t().contiguous()
    assert_exact(lambda: (F.linear(x, w, bias), x @ columns, w @ x.t(), columns.t() @ x.t()))
