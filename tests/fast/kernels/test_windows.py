import math
import random

import pytest
from fast.differential import assert_exact, small_integers

import refflow
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")


def assert_exact_with_gradients(function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]

    def with_gradients():
        result = function(*inputs)
        output = result[0] if isinstance(result, tuple) else result
        grad = small_integers(*output.shape, dtype=output.dtype)
        return result, refflow.autograd.grad(output, inputs, grad)

    assert_exact(with_gradients)


def assert_convolution_exact(image, filters, options, prepare=lambda x: x):
    convolve = getattr(F, f"conv{len(image) - 2}d")
    inputs = prepare(small_integers(*image)), prepare(small_integers(*filters))
    bias = small_integers(filters[0], dtype=inputs[0].dtype)
    assert_exact_with_gradients(lambda *each: convolve(*each, **options), *inputs, bias)


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((1, 3, 70, 70), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 70, 27, 29), (37, 70, 3, 3), {"padding": 1}),
        ((1, 150, 7, 7), (100, 150, 3, 3), {"padding": 1}),
        ((5, 130, 7, 7), (129, 130, 1, 1), {}),
        ((9, 6, 13, 14), (8, 3, 3, 3), {"stride": 2, "padding": 1, "groups": 2}),
        ((1, 700, 14, 14), (50, 700, 1, 1), {}),
        ((3, 40, 30, 30), (50, 40, 1, 1), {"stride": 2}),
        ((1, 4, 9, 9), (5, 4, 1, 1), {"padding": 2}),
        ((2, 24, 20, 20), (24, 1, 3, 3), {"padding": 1, "groups": 24}),
        ((2, 12, 19, 23), (9, 4, 2, 3), {"stride": (3, 1), "dilation": (2, 4), "groups": 3}),
        ((1, 2, 30, 31), (3, 2, 26, 27), {"padding": 1}),
        ((2, 1, 3000), (4, 1, 5), {"padding": 9}),
        ((2, 3, 6, 9, 20), (7, 3, 3, 2, 3), {"padding": (1, 0, 1), "stride": (2, 1, 1)}),
    ],
)
def test_convolution_and_its_gradients_agree(image, filters, options):
    assert_convolution_exact(image, filters, options)


@pytest.mark.parametrize("seed", range(30))
def test_convolution_agrees_on_random_geometry(seed):
    draw = random.Random(seed).randint
    rank, groups = draw(1, 3), draw(1, 2)
    kernel, stride, dilation = ([draw(1, 3) for _ in range(rank)] for _ in range(3))
    padding = [draw(0, 3) for _ in range(rank)]
    least = [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    size = [max(1, n) + draw(0, 60 // rank**2) for n in least]
    channels = draw(1, 5)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    filters = (groups * draw(1, 8), channels, *kernel)
    assert_convolution_exact((draw(1, 3), groups * channels, *size), filters, options)


def channels_last(x):
    return x.contiguous(memory_format=refflow.channels_last)


@pytest.mark.parametrize("prepare", [channels_last, lambda x: x.mT, lambda x: x.half()])
def test_other_layouts_and_16_bit_floats_agree(prepare):
    assert_convolution_exact((2, 5, 12, 12), (6, 5, 3, 3), {"padding": 1}, prepare)
    assert_convolution_exact((2, 5, 12, 12), (6, 5, 1, 1), {}, prepare)
    image = prepare(small_integers(2, 5, 12, 12))
    assert_exact_with_gradients(lambda x: F.max_pool2d(x, 3, 2, return_indices=True), image)


def test_nan_reaches_only_the_windows_that_hold_it():
    x = small_integers(1, 2, 20, 20)
    x[0, 0, 5, 19] = x[0, 1, 0, 0] = x[0, 1, 12, 7] = math.nan
    for stride in (1, 2):
        assert_exact(F.conv2d, x, small_integers(3, 2, 3, 3), None, stride, 1)


@pytest.mark.parametrize(
    ("image", "window"),
    [
        ((2, 20, 56, 56), (3, 2, 1)),
        ((3, 9, 600), (2, 1, 1)),
        ((1, 2, 17, 23), ((2, 5), (1, 3), (0, 2))),
        ((1, 2, 17, 23), (3, 2, 1, 3)),
        ((1, 2, 8, 10), (3, 2, 1, 1, True)),
        ((1, 2, 5, 5), (5,)),
    ],
)
def test_max_pooling_agrees_on_ties_nan_and_minus_infinity(image, window):
    x = small_integers(*image)
    x[small_integers(*image, low=0, high=40) == 0] = math.nan
    x[..., :4, :4] = -math.inf
    assert_exact_with_gradients(lambda x: F.max_pool2d(x, *window, return_indices=True), x)


@pytest.mark.parametrize("channels", [8, 77])
def test_adaptive_max_pooling_across_channels_agrees_on_ties_and_nan(channels):
    x = small_integers(2, channels, 11, 13)
    x[small_integers(*x.shape, low=0, high=30) == 0] = math.nan
    x = x.contiguous(memory_format=refflow.channels_last)
    assert_exact_with_gradients(lambda x: F.adaptive_max_pool2d(x, (3, 4), True), x)
