import math

import pytest
from fast.differential import small_integers
from fast.test_windows import assert_exact_with_gradients

from refflow.nn import functional as F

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
