"""A composite that runs on blocks of rows gives what the whole call gives."""

import pytest

import refflow
from refflow._fast.runtime import row_blocks
from refflow.nn import functional as F

MATRIX, IMAGES = (1031, 1543), (6, 24, 101, 113)
CALLS = {
    "mean": (MATRIX, F.mse_loss),
    "sum": (MATRIX, lambda x, y: F.huber_loss(x, y, "sum")),
    "none": (MATRIX, lambda x, y: F.l1_loss(x, y, reduction="none")),
    "batchmean": (MATRIX, lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True)),
    "batchmean of one": (
        (1, *MATRIX),
        lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True),
    ),
    "triplet": (MATRIX, lambda x, y: F.triplet_margin_loss(x, y, -y)),
    "vecdot": (IMAGES, lambda x, y: refflow.linalg.vecdot(x, y, dim=2)),
    "normalize": (IMAGES, lambda x, y: F.normalize(x, dim=(-1, 1))),
    "permuted": (IMAGES, lambda x, y: F.softsign(x.permute(2, 0, 3, 1))),
    "trapezoid": (MATRIX, lambda x, y: refflow.cumulative_trapezoid(x, y)),
    "interpolate": (IMAGES, lambda x, y: F.interpolate(x, (50, 70), mode="bilinear")),
    "grid_sample": (IMAGES, lambda x, y: F.grid_sample(x, y[..., :2], align_corners=True)),
    "lp_pool": (IMAGES, lambda x, y: F.lp_pool2d(x, 2, 3)),
}


@pytest.fixture
def cuts(monkeypatch):
    found, run = [], row_blocks._run_blocks
    monkeypatch.setattr(row_blocks, "_run_blocks", lambda *args: found.append(args) or run(*args))
    with refflow.set_backend("fast"):
        yield found


@pytest.mark.parametrize("name", CALLS)
def test_blocks_agree_with_the_whole_call(name, cuts):
    shape, function = CALLS[name]
    x, y = (refflow.randn(shape).bfloat16() for _ in range(2))
    whole = function(x.clone().requires_grad_(), y).detach()
    assert not cuts
    found = function(x, y)
    assert len(cuts) == 1
    assert (found.dtype, found.stride()) == (whole.dtype, whole.stride())
    refflow.testing.assert_close(found, whole, rtol=2**-7, atol=0)


def test_a_dim_that_the_op_mixes_is_not_cut(cuts):
    F.normalize(refflow.ones(MATRIX, dtype=refflow.bfloat16), dim=0)
    assert not cuts


def test_an_error_names_the_whole_shapes(cuts):
    x, grid = (refflow.ones(each, dtype=refflow.bfloat16) for each in (IMAGES, (6, 5, 5, 3)))
    with pytest.raises(RuntimeError, match=r"\(6, 24, 101, 113\)"):
        F.grid_sample(x, grid, align_corners=True)
    assert cuts
