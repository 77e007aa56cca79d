import math
import random

import pytest
from fast.differential import small_integers
from fast.kernels.test_windows import assert_exact_with_gradients, channels_last

from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")
in_both_formats = pytest.mark.parametrize("prepare", [lambda x: x, channels_last])


def assert_agrees(x, weight, **options):
    channels = x.shape[1]
    inputs = x, weight, small_integers(channels, dtype=x.dtype)
    assert_exact_with_gradients(lambda *each: F.conv2d(*each, groups=channels, **options), *inputs)


@in_both_formats
@pytest.mark.parametrize(
    ("image", "size", "stride"),
    [((2, 19, 57, 50), 3, 1), ((2, 19, 57, 50), 3, 2), ((3, 270, 7, 7), 5, 1)],
)
def test_large_and_small_maps_agree(image, size, stride, prepare):
    weight = small_integers(image[1], 1, size, size)
    assert_agrees(prepare(small_integers(*image)), weight, stride=stride, padding=size // 2)


@in_both_formats
@pytest.mark.parametrize("seed", range(25))
def test_random_geometry_agrees(seed, prepare):
    draw = random.Random(seed).randint
    kernel, stride, dilation = ([draw(1, most), draw(1, most)] for most in (4, 3, 3))
    padding = [draw(0, 5), draw(0, 5)]
    least = [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    size = [max(1, n) + draw(0, most) for n, most in zip(least, (6, 40), strict=True)]
    x = prepare(small_integers(draw(1, 2), draw(16, 21), *size))
    weight = small_integers(x.shape[1], 1, *kernel)
    assert_agrees(x, weight, stride=stride, padding=padding, dilation=dilation)


@in_both_formats
@pytest.mark.parametrize("stride", [1, 2])
def test_infinities_reach_only_what_they_must(stride, prepare):
    x, weight = small_integers(1, 17, 10, 10), small_integers(17, 1, 3, 3)
    x[0, 0, 4, 9] = x[0, 16, 9, 0] = weight[1, 0, 0, 0] = weight[15, 0, 2, 1] = math.inf
    for padding in (0, 1):
        assert_agrees(prepare(x), weight, stride=stride, padding=padding)
