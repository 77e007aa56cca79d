import itertools
import math
import random
from functools import partial

import pytest
from fast.differential import assert_exact, assert_same, on_kernels, on_reference, small_integers
from fast.kernels.test_windows import assert_exact_with_gradients

import refflow
from refflow.core.tensor.metadata import dense
from refflow.nn import functional as F
from refflow.ops.nn.interpolation_taps import Resizing, nearest_sources, resize

pytestmark = pytest.mark.usefixtures("isa")
in_both_formats = pytest.mark.parametrize(
    "prepare", [lambda x: x, lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)]
)


@in_both_formats
@pytest.mark.parametrize("image", [(2, 21, 30, 37), (3, 3, 9, 70), (1, 1, 2, 3), (1, 2, 300)])
@pytest.mark.parametrize("factor", [2, 0.5])
def test_resizing_and_its_gradient_agree(image, factor, prepare):
    x = prepare(small_integers(*image))
    for mode in ("linear" if len(image) == 3 else "bilinear", "nearest"):
        assert_exact_with_gradients(lambda x, mode=mode: F.interpolate(x, None, factor, mode), x)


@in_both_formats
@pytest.mark.parametrize(
    ("image", "window"),
    [((2, 21, 40, 37), (4, 2, 1)), ((2, 3, 900), (8, 1, 4)), ((1, 17, 5, 6, 7), (2, 3, 1))],
)
def test_average_pooling_and_its_gradient_agree(image, window, prepare):
    x = prepare(small_integers(*image))
    x[0, 1, 2] = math.inf
    pool = getattr(F, f"avg_pool{len(image) - 2}d")
    assert_exact_with_gradients(lambda x: pool(x, *window), x)


@in_both_formats
@pytest.mark.parametrize(
    ("image", "window"),
    [((2, 21, 50, 47), (3, 2, 1)), ((2, 17, 90), (4, 1, 2, 2)), ((2, 18, 5, 6, 17), (3, 2, 1))],
)
def test_max_pooling_agrees_in_any_rank_and_format(image, window, prepare):
    x = small_integers(*image)
    x[small_integers(*image, low=0, high=40) == 0] = math.nan
    x[..., :4] = -math.inf
    pool = getattr(F, f"max_pool{len(image) - 2}d")
    assert_exact_with_gradients(lambda x: pool(x, *window, return_indices=True), prepare(x))


@pytest.mark.parametrize("window", [(3, 1, 1, 1), ((2, 3), (2, 1), (0, 7), (1, 3)), (4, 1, 0, 4)])
def test_unfold_and_fold_agree(window):
    assert_exact_with_gradients(lambda x: F.unfold(x, *window), small_integers(2, 9, 30, 33))


@in_both_formats
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_and_its_gradient_agree(mode, prepare):
    x = prepare(small_integers(2, 19, 30, 37))
    assert_exact_with_gradients(lambda x: F.pad(x, (3, 9, -1, 2), mode), x)


@in_both_formats
@pytest.mark.parametrize("widths", [(3, 9, -1, 2), (0, 1), (-2, 2, 0, 0, 1, 0, 0, 3)])
def test_padding_with_a_constant_and_its_gradient_agree(widths, prepare):
    x = prepare(small_integers(2, 19, 30, 37))
    assert_exact_with_gradients(lambda x: F.pad(x, widths, value=7), x)


@pytest.mark.parametrize("seed", range(20))
def test_nearest_sources_are_those_of_the_formula(seed):
    """Many positions lie next to a whole number, where one rounding decides."""
    choose = random.Random(seed)
    size, resized = choose.randint(1, 700), choose.randint(1, 700)
    step = choose.choice([size / resized, 1 / choose.choice([0.1, 0.3, 0.7, 1.1, 1.7, 3])])
    for centre, bits in itertools.product([0.0, 0.5], [0, 32, 64]):
        meta = dense((resized,), refflow.int64)
        assert_exact(
            partial(
                nearest_sources,
                meta=meta,
                size=size,
                step=step,
                centre=centre,
                position_bits=bits,
            )
        )


@pytest.mark.parametrize("seed", range(20))
def test_resizing_takes_the_taps_of_its_formula(seed):
    """Resizing the identity shows each weight. An infinity shows the taps whose weight is 0."""
    choose = random.Random(seed)
    size, resized = choose.randint(1, 90), choose.randint(1, 90)
    weights = refflow.eye(size)
    modes = itertools.product(["bilinear", "bicubic"], *[[False, True]] * 2)
    for x, options in itertools.product(
        [weights, weights.masked_fill(weights > 0, math.inf)], modes
    ):
        resizing = partial(
            resize, x, dim=1, resizing=Resizing(size, resized, size / resized, *options)
        )
        actual, expected = on_kernels(resizing), on_reference(resizing)
        assert_same(actual.isfinite(), expected.isfinite())
        if x is weights:
            refflow.testing.assert_close(actual, expected, rtol=0, atol=2**-20)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("counts_padding", [False, True])
def test_windows_that_overhang_are_divided_by_their_own_counts(ceil_mode, counts_padding):
    x = small_integers(2, 3, 8, 9, 10)
    assert_exact(F.avg_pool3d, x, (3, 4, 2), (2, 3, 3), (1, 2, 0), ceil_mode, counts_padding)


@in_both_formats
def test_adaptive_average_pooling_and_its_gradient_agree(prepare):
    x = prepare(small_integers(3, 21, 50, 22))  # Cells of 2 and of 4 inputs have exact means.
    assert_exact_with_gradients(lambda x: F.adaptive_avg_pool2d(x, (25, 7)), x)
