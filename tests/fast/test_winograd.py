import math

import numpy as np
import pytest
from fast.differential import assert_same, on_kernels, on_reference, small_integers, values

import refflow
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")


def with_gradients(x, weight, bias, padding):
    y = F.conv2d(x, weight, bias, padding=padding)
    return y, *refflow.autograd.grad(y, (x, weight), small_integers(*y.shape))


@pytest.mark.parametrize(
    ("image", "filters", "padding", "format"),
    [
        ((1, 150, 7, 7), 37, 1, refflow.contiguous_format),
        ((2, 27, 13, 75), 24, (0, 2), refflow.contiguous_format),
        ((5, 200, 14, 18), 24, 1, refflow.contiguous_format),  # two waves
        ((9, 24, 5, 3), 70, (2, 1), refflow.contiguous_format),
        ((2, 41, 11, 12), 33, 1, refflow.channels_last),
    ],
)
def test_whole_numbers_come_out_within_rounding_of_their_exact_sums(
    image, filters, padding, format
):
    """A lost or misplaced term is off by at least 1."""
    x = small_integers(*image).contiguous(memory_format=format).requires_grad_()
    weight = small_integers(filters, image[1], 3, 3).requires_grad_()
    operands = x, weight, small_integers(filters), padding
    pairs = zip(
        on_kernels(with_gradients, *operands), on_reference(with_gradients, *operands), strict=True
    )
    for actual, expected in pairs:
        error = np.abs(values(actual) - values(expected)).max()
        assert 0 < error < 2.0**-17 * np.abs(values(expected)).max()  # 0 would be the direct sum
        assert actual.stride() == expected.stride()


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_what_is_not_finite_reaches_only_the_windows_that_hold_it(special):
    x, weight = small_integers(1, 24, 12, 12), small_integers(24, 24, 3, 3)
    x[0, 3, 5, 6] = special
    operands = x.requires_grad_(), weight.requires_grad_(), None, 1
    actual, expected = (
        on_kernels(with_gradients, *operands),
        on_reference(with_gradients, *operands),
    )
    assert_same(actual[::2], expected[::2])


def test_a_write_through_data_is_seen_by_the_next_call():
    x, weight = refflow.randn(1, 32, 8, 8), refflow.randn(32, 32, 3, 3)
    before = on_kernels(F.conv2d, x, weight)
    weight.data.mul_(2)
    assert_same(on_kernels(F.conv2d, x, weight), before * 2)
