"""Winograd's convolution keeps a direct sum's bound in every element, whatever the data."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.ndimage
from fast.differential import (
    assert_exact,
    assert_same,
    on_kernels,
    on_reference,
    small_integers,
    tensor_of,
    values,
)

import refflow
from refflow._fast.runtime.native import lib
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")


def with_gradients(x, weight, grad, padding):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = F.conv2d(x, weight, padding=padding)
    return y, *refflow.autograd.grad(y, (x, weight), grad)


def errors(x, weight, grad, padding=1, format=refflow.contiguous_format):
    """For the output and both gradients, the largest error over a direct sum's likely error."""
    x, weight, grad = (tensor_of(each, refflow.float32) for each in (x, weight, grad))
    operands = x.contiguous(memory_format=format), weight, grad.contiguous(memory_format=format)
    actual = on_kernels(with_gradients, *operands, padding)
    exact, magnitudes, counts = (
        on_reference(with_gradients, *(change(each.double()) for each in operands), padding)
        for change in (refflow.clone, refflow.abs, refflow.ones_like)
    )
    assert [each.stride() for each in actual] == [each.stride() for each in exact]
    shares = []
    for results in zip(actual, exact, magnitudes, counts, strict=True):
        got, truth, magnitude, count = map(values, results)
        assert not got[magnitude == 0].any()
        likely = 2 * np.sqrt(count) * 2.0**-24 * magnitude + 2.0**-126
        shares.append((np.abs(got - truth) / likely).max())
    return np.array(shares)


@pytest.fixture
def without_winograd():
    before, lib.uses_winograd = lib.uses_winograd, False
    yield
    lib.uses_winograd = before


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@pytest.mark.parametrize(
    ("image", "filters", "padding", "format"),
    [
        ((1, 150, 7, 7), 69, 1, refflow.contiguous_format),
        ((2, 70, 13, 75), 64, (0, 2), refflow.contiguous_format),
        ((5, 200, 14, 18), 64, 1, refflow.contiguous_format),  # two waves
        ((9, 250, 5, 3), 70, (2, 1), refflow.contiguous_format),
        ((2, 81, 11, 12), 67, 1, refflow.channels_last),
    ],
)
def test_ordinary_data_gets_winograd_and_a_direct_sums_likely_error(
    image, filters, padding, format, request
):
    x, weight = np.maximum(normal(*image), 0), normal(filters, image[1], 3, 3)
    shape = F.conv2d(refflow.empty(image), refflow.empty(weight.shape), padding=padding).shape
    operands = x, weight, normal(*shape), padding, format
    with_winograd = errors(*operands)
    assert with_winograd.max() < 1
    request.getfixturevalue("without_winograd")
    assert (with_winograd != errors(*operands))[:2].all()


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_environment_can_switch_it_off(setting):
    script = "from refflow._fast.runtime.native import lib; print(lib.uses_winograd)"
    environment = os.environ | {"REFFLOW_WINOGRAD": setting}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=environment)) == int(
        setting
    )


def test_smooth_maps_with_patches_of_zeros_get_winograd_too(request):
    x = np.maximum(scipy.ndimage.gaussian_filter(normal(2, 64, 12, 14), (0, 0, 1, 1)), 0)
    operands = x, normal(40, 64, 3, 3), normal(2, 40, 12, 14)
    with_winograd = errors(*operands)
    assert with_winograd.max() < 1
    request.getfixturevalue("without_winograd")
    assert with_winograd[0] != errors(*operands)[0]


def scaled(index, factor):
    def change(array):
        array[index] *= factor

    return change


def spread(*dims):
    """Multiplies by factors of very different sizes, which vary along `dims`."""

    def change(array):
        shape = [size if dim in dims else 1 for dim, size in enumerate(array.shape)]
        array *= np.exp(4 * normal(*shape))

    return change


def as_after_max_pool(array):
    array *= normal(*array.shape, 2)[..., 0] > 1.3


def unchanged(array):
    pass


AT = np.s_
MAPS_AND_FILTERS = {
    "outlier": (scaled(AT[0, 3, 5, 6], 1e9), unchanged),
    "mild outlier": (scaled(AT[0, 3, 5, 6], 2e3), unchanged),
    "bright pixel": (scaled(AT[:, :, 5, 6], 300), unchanged),
    "bright border": (scaled(AT[:, :, -1], 1e4), unchanged),
    "outlier that filters ignore": (scaled(AT[0, 3, 5, 6], 1e9), scaled(AT[3::2, 3::2], 0)),
    "one loud channel": (scaled(AT[:, 7], 1e6), unchanged),
    "hole": (scaled(AT[0, :, 2:8, 3:9], 0), unchanged),
    "dim region": (scaled(AT[0, :, 2:8, 3:9], 1e-4), unchanged),
    "sparse": (as_after_max_pool, unchanged),
    "scales by channel": (spread(1), unchanged),
    "scales by pixel": (spread(2, 3), unchanged),
    "scales by filter and channel": (spread(1), spread(0, 1)),
    "scales by tap": (scaled(AT[:, :, 5, 6], 1e3), spread(2, 3)),
    "causal mask": (scaled(AT[:, :, 7:], 1e5), scaled(AT[:, :, 2], 0)),
    "some filters masked": (scaled(AT[:, :, 7:], 1e5), scaled(AT[5::9, :, 2], 0)),
    "nearly masked": (scaled(AT[:, :, 7:], 1e5), scaled(AT[:, :, 2], 1e-7)),
    "pruned filters": (unchanged, scaled(AT[5::9], 0)),
}


@pytest.mark.parametrize("format", [refflow.contiguous_format, refflow.channels_last])
@pytest.mark.parametrize("kind", MAPS_AND_FILTERS)
def test_an_outputs_error_follows_its_own_terms(kind, format):
    x, weight, grad = normal(2, 70, 11, 13), normal(67, 70, 3, 3), normal(2, 67, 11, 13)
    of_maps, of_filters = MAPS_AND_FILTERS[kind]
    of_maps(x), of_maps(grad), of_filters(weight)
    assert errors(x, weight, grad, format=format).max() < 2


@pytest.mark.parametrize(
    ("of_maps", "of_filters"),
    [(1e-28, 1e10), (1e15, 1e-28), (1e-17, 1e-17), (1e25, 1e3), (1e-41, 1e30)],
)
def test_the_check_holds_where_squares_overflow_or_underflow(of_maps, of_filters):
    x, weight = normal(1, 64, 12, 12), normal(64, 64, 3, 3) * of_filters
    x[:, :, 5, 6] *= 1e4
    weight[0, 0] = 0.3
    x[:, 0] = 0
    assert errors(x * of_maps, weight, x / 1e4).max() < 2


@pytest.mark.parametrize("step", [1, 10, 100, 1e3])
@pytest.mark.parametrize("filters", [np.full((1, 1, 3, 3), 0.3), normal(64, 1, 3, 3)])
def test_equal_channels_whose_errors_add_up_stay_within_the_worst_case(filters, step):
    x = np.repeat(normal(2, 1, 12, 12), 64, 1)
    x[:, :, 6:, 5:] *= step
    worst_over_likely = math.sqrt(9 * 64) / 2
    assert errors(x, np.broadcast_to(filters, (64, 64, 3, 3)), x).max() < worst_over_likely


@pytest.mark.parametrize("seed", [83, 153, 345])  # Such roundings are rare.
def test_equal_channels_stay_within_the_worst_case_in_corners_that_have_one_tap(seed):
    draw, channels = np.random.default_rng(seed).standard_normal, 63
    x, weight = 1 + 0.05 * draw((4, 1, 12, 12)), draw((256, 1, 3, 3))
    x, weight = (tensor_of(each, refflow.float32) for each in (x, weight))
    actual = on_kernels(F.conv2d, *(e.repeat(1, channels, 1, 1) for e in (x, weight)), None, 1, 2)
    exact, magnitude = (
        channels * values(on_reference(F.conv2d, f(x.double()), f(weight.double()), None, 1, 2))
        for f in (refflow.clone, refflow.abs)
    )
    assert (np.abs(values(actual) - exact) / magnitude).max() < 9 * channels * 2.0**-24


def test_whole_numbers_add_up_exactly():
    x, weight = small_integers(1, 64, 12, 12), small_integers(64, 64, 3, 3, low=1)
    assert_exact(with_gradients, x, weight, x, 1)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("operand", range(3))
def test_what_is_not_finite_reaches_only_the_sums_that_hold_it(special, operand):
    arrays = normal(1, 64, 12, 12), normal(64, 64, 3, 3), normal(1, 64, 12, 12)
    arrays[operand][0, 3, 2, 2] = special
    operands = [tensor_of(each, refflow.float32) for each in arrays]
    actual, expected = (on(with_gradients, *operands, 1) for on in (on_kernels, on_reference))
    refflow.testing.assert_close(actual, expected, rtol=0, atol=1e-3, equal_nan=True)


def test_a_write_through_data_is_seen_by_the_next_call():
    x, weight = refflow.randn(1, 128, 8, 8), refflow.randn(32, 128, 3, 3)
    before = on_kernels(F.conv2d, x, weight)
    weight.data.mul_(2)
    assert_same(on_kernels(F.conv2d, x, weight), before * 2)


def test_a_compiled_residual_layer_is_right_whether_or_not_winograd_declines():
    conv = refflow.nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False)

    def block(x):
        return (conv(x.relu()) + x.sin()).relu().mean(0)

    compiled = refflow.compile(block)
    for last_image in (1, 1, 1, 0, 1, 0):  # zeros make it decline after it has written outputs
        x = refflow.randn(3, 64, 32, 32)
        x[-1] *= last_image
        expected = on_reference(block, x)
        refflow.testing.assert_close(compiled(x), expected, rtol=0, atol=1e-5)


# The weight gradient takes Winograd's way only where each of its sums has some hundreds of terms.


def weight_errors(x, grad, padding=1, format=refflow.contiguous_format):
    """The error of each weight over a direct sum's likely error."""
    shape = grad.shape[1], x.shape[1], 3, 3

    def gradient(x, grad):
        weight = x.new_zeros(shape, requires_grad=True)
        return refflow.autograd.grad(F.conv2d(x, weight, padding=padding), weight, grad)[0]

    x, grad = (
        tensor_of(each, refflow.float32).contiguous(memory_format=format) for each in (x, grad)
    )
    got = values(on_kernels(gradient, x, grad))
    truth, magnitude = (
        values(on_reference(gradient, f(x.double()), f(grad.double())))
        for f in (refflow.clone, refflow.abs)
    )
    assert not got[magnitude == 0].any()
    return np.abs(got - truth) / (
        2 * math.sqrt(grad[:, 0].numel()) * 2.0**-24 * magnitude + 2.0**-126
    )


@pytest.mark.parametrize(
    ("image", "filters", "padding", "format"),
    [
        ((2, 25, 22, 27), 33, 1, refflow.contiguous_format),
        ((1, 70, 13, 75), 24, (0, 2), refflow.channels_last),
        ((17, 130, 7, 7), 35, (2, 1), refflow.contiguous_format),
        ((3, 24, 41, 43), 24, 1, refflow.contiguous_format),  # two waves
    ],
)
def test_the_weight_gradient_of_ordinary_data_gets_winograd(
    image, filters, padding, format, request
):
    shape = F.conv2d(
        refflow.empty(image), refflow.empty(filters, image[1], 3, 3), padding=padding
    ).shape
    operands = np.maximum(normal(*image), 0), normal(*shape), padding, format
    with_winograd = weight_errors(*operands)
    assert with_winograd.max() < 1
    request.getfixturevalue("without_winograd")
    assert (with_winograd != weight_errors(*operands)).mean() > 0.5


UNEVEN_MAPS = {
    **{
        kind: of_maps
        for kind, (of_maps, of_filters) in MAPS_AND_FILTERS.items()
        if of_filters is unchanged
    },
    "dead channels": scaled(AT[:, 3::5], 0),
    "channels of one row": scaled(AT[:, 1::8, 1:], 0),
    "outlier in a corner": scaled(AT[1, 2::9, -1, -1], 1e7),
    "faint channels": scaled(AT[:, 2::7], 1e-30),
}


@pytest.mark.parametrize("kind", UNEVEN_MAPS)
def test_a_weights_error_follows_its_own_terms(kind):
    x, grad = normal(2, 27, 30, 33), normal(2, 25, 30, 33)
    UNEVEN_MAPS[kind](x)
    assert weight_errors(x, grad).max() < 2
    UNEVEN_MAPS[kind](grad)
    assert weight_errors(x, grad).max() < 2


@pytest.mark.parametrize("spread", [0.01, 0.3, 3])
def test_equal_tiles_whose_errors_add_up_stay_within_the_worst_case(spread):
    x, grad = (np.tile(1 + spread * normal(1, count, 4, 4), (2, 1, 4, 4)) for count in (64, 65))
    assert weight_errors(x, grad).max() < math.sqrt(grad[:, 0].size) / 2


def test_a_large_weight_gradient_of_whole_numbers_is_exact():
    x, weight = small_integers(2, 24, 30, 30), small_integers(24, 24, 3, 3)
    assert_exact(with_gradients, x, weight, x, 1)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [0, 2])
def test_what_is_not_finite_reaches_only_its_own_weights(special, operand):
    arrays = normal(2, 24, 30, 30), normal(24, 24, 3, 3), normal(2, 24, 30, 30)
    arrays[operand][1, 4, 0, 2] = special
    operands = [tensor_of(each, refflow.float32) for each in arrays]
    actual, expected = (on(with_gradients, *operands, 1)[2] for on in (on_kernels, on_reference))
    refflow.testing.assert_close(actual, expected, rtol=0, atol=1e-2, equal_nan=True)
