"""A reference body holds a small multiple of its inputs and outputs, and so takes real sizes.

Each call here has sizes at which the obvious broadcast would need far more.
"""

import tracemalloc

import numpy as np
import pytest
import torch

import refflow as rf
from refflow.nn import functional as F


def floats(*shape):
    return rf.rand(shape).add(0.5).requires_grad_()


def ints(high, *shape):
    return rf.randint(high, shape)


def signs(*shape):
    return (rf.rand(shape) * 2 - 1).requires_grad_()


# For each name, the function and what makes its inputs.
CALLS = {
    "conv2d": (
        lambda x, w: F.conv2d(x, w, padding=3),
        lambda: [floats(2, 8, 48, 48), floats(8, 8, 7, 7)],
    ),
    "conv2d-depthwise": (
        lambda x, w: F.conv2d(x, w, padding=3, groups=16),
        lambda: [floats(2, 16, 48, 48), floats(16, 1, 7, 7)],
    ),
    "conv2d-patches": (
        lambda x, w: F.conv2d(x, w, stride=16),
        lambda: [floats(2, 3, 128, 128), floats(64, 3, 16, 16)],
    ),
    "conv1d-long": (F.conv1d, lambda: [floats(1, 2, 8000), floats(2, 2, 1000)]),
    "conv1d-frames": (
        lambda x, w: F.conv1d(x, w, stride=16),
        lambda: [floats(1, 1, 30000), floats(8, 1, 2048)],
    ),
    "conv3d": (F.conv3d, lambda: [floats(1, 4, 24, 24, 24), floats(4, 4, 5, 5, 5)]),
    "conv_transpose2d": (F.conv_transpose2d, lambda: [floats(2, 8, 48, 48), floats(8, 8, 7, 7)]),
    "max_pool2d": (lambda x: F.max_pool2d(x, 9, 1, 4), lambda: [floats(2, 8, 48, 48)]),
    "max_pool1d": (lambda x: F.max_pool1d(x, 100, 1), lambda: [floats(2, 2, 8000)]),
    "max_pool3d": (lambda x: F.max_pool3d(x, 5, 1), lambda: [floats(1, 4, 24, 24, 24)]),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 47), lambda: [floats(2, 8, 48, 48)]),
    "adaptive_max_pool3d": (
        lambda x: F.adaptive_max_pool3d(x, 23),
        lambda: [floats(1, 4, 24, 24, 24)],
    ),
    "fractional_max_pool2d": (
        lambda x: F.fractional_max_pool2d(x, 9, 38),
        lambda: [floats(2, 8, 48, 48)],
    ),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 31, 1, 15), lambda: [floats(2, 8, 48, 48)]),
    "avg_pool1d": (lambda x: F.avg_pool1d(x, 100, 1), lambda: [floats(2, 2, 8000)]),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 47), lambda: [floats(2, 8, 48, 48)]),
    "lp_pool2d": (lambda x: F.lp_pool2d(x, 2, 25, 1), lambda: [floats(2, 8, 64, 64)]),
    "interpolate-bicubic": (
        lambda x: F.interpolate(x, 100, mode="bicubic"),
        lambda: [floats(2, 4, 48, 48)],
    ),
    "interpolate-antialias": (
        lambda x: F.interpolate(x, 20, mode="bicubic", antialias=True),
        lambda: [floats(1, 3, 200, 200)],
    ),
    "interpolate-lanczos": (
        lambda x: F.interpolate(x, 100, mode="lanczos", antialias=True),
        lambda: [floats(2, 4, 48, 48)],
    ),
    "interpolate-trilinear": (
        lambda x: F.interpolate(x, 30, mode="trilinear"),
        lambda: [floats(1, 2, 16, 16, 16)],
    ),
    "grid_sample": (F.grid_sample, lambda: [floats(2, 8, 48, 48), signs(2, 48, 48, 2)]),
    "grid_sample-bicubic": (
        lambda x, g: F.grid_sample(x, g, "bicubic"),
        lambda: [floats(2, 8, 48, 48), signs(2, 48, 48, 2)],
    ),
    "unfold": (lambda x: F.unfold(x, 5), lambda: [floats(2, 4, 32, 32)]),
    "fold": (lambda x: F.fold(x, 32, 5), lambda: [floats(2, 100, 784)]),
    "local_response_norm": (
        lambda x: F.local_response_norm(x, 31),
        lambda: [floats(2, 64, 16, 16)],
    ),
    "cdist": (rf.cdist, lambda: [floats(200, 64), floats(200, 64)]),
    "cdist-3": (lambda x, y: rf.cdist(x, y, 3), lambda: [floats(120, 64), floats(120, 64)]),
    "pdist": (F.pdist, lambda: [floats(150, 64)]),
    "isin": (rf.isin, lambda: [floats(20000), floats(2000)]),
    "isin-ints": (rf.isin, lambda: [ints(10**9, 20000), ints(10**9, 2000)]),
    "searchsorted": (rf.searchsorted, lambda: [floats(20, 1000).sort().values, floats(20, 1000)]),
    "searchsorted-rows": (
        rf.searchsorted,
        lambda: [floats(10000, 4).sort().values, floats(10000, 2)],
    ),
    "bucketize": (rf.bucketize, lambda: [floats(20000), floats(1000).sort().values]),
    "histc": (lambda x: rf.histc(x, 500), lambda: [rf.rand(30000)]),
    "histogram": (lambda x: rf.histogram(x, 500), lambda: [rf.rand(30000)]),
    "histogramdd": (lambda x: rf.histogramdd(x, [40, 40])[0], lambda: [rf.rand(15000, 2)]),
    "bincount": (rf.bincount, lambda: [ints(1000, 30000), rf.rand(30000)]),
    "mode": (rf.mode, lambda: [floats(30, 1000)]),
    "kthvalue": (lambda x: x.kthvalue(300), lambda: [floats(30, 1000)]),
    "quantile": (lambda x, q: x.quantile(q, 1), lambda: [floats(30, 1000), rf.rand(100)]),
    "cummax": (lambda x: x.cummax(1), lambda: [floats(30, 1000)]),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), lambda: [floats(30, 1000)]),
    "cumprod": (lambda x: x.cumprod(1), lambda: [floats(30, 1000)]),
    "cumprod-zeros": (lambda x: (x - 1).relu().cumprod(1), lambda: [floats(30, 1000)]),
    "prod": (lambda x: (x - 1).relu().prod(1), lambda: [floats(30, 1000)]),
    "embedding": (
        lambda i, w: F.embedding(i, w, 0, scale_grad_by_freq=True),
        lambda: [ints(1000, 2000), floats(1000, 16)],
    ),
    "embedding_bag": (F.embedding_bag, lambda: [ints(500, 100, 200), floats(500, 64)]),
    "embedding_bag-max": (
        lambda i, w: F.embedding_bag(i, w, mode="max"),
        lambda: [ints(500, 100, 200), floats(500, 64)],
    ),
    "one_hot": (F.one_hot, lambda: [ints(1000, 50)]),
    "nll_loss": (F.nll_loss, lambda: [floats(40, 1000), ints(1000, 40)]),
    "cross_entropy": (
        lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1),
        lambda: [floats(40, 1000), ints(1000, 40)],
    ),
    "multi_margin_loss": (F.multi_margin_loss, lambda: [floats(40, 1000), ints(1000, 40)]),
    "multilabel_margin_loss": (
        F.multilabel_margin_loss,
        lambda: [floats(60, 200), ints(200, 60, 200)],
    ),
    "ctc_loss": (
        lambda x, t: F.ctc_loss(x, t, [60] * 16, [15] * 16),
        lambda: [floats(60, 16, 40), ints(39, 16, 15) + 1],
    ),
    "bilinear": (F.bilinear, lambda: [floats(1000, 32), floats(1000, 32), floats(32, 32, 32)]),
    "einsum": (
        lambda *x: rf.einsum("ij,kl,jk->il", *x),
        lambda: [floats(100, 100) for _ in range(3)],
    ),
    "einsum-broadcast": (
        lambda *x: rf.einsum("bij,bjk->bik", *x),
        lambda: [floats(200, 1, 128), floats(1, 128, 128)],
    ),
    "matmul-shared-left": (rf.matmul, lambda: [floats(128, 128), floats(200, 128, 1)]),
    "matmul-shared-right": (rf.matmul, lambda: [floats(200, 1, 128), floats(1, 128, 128)]),
    "matmul-both": (rf.matmul, lambda: [floats(40, 1, 4, 256), floats(1, 40, 256, 4)]),
    "addbmm": (rf.addbmm, lambda: [floats(128, 128), floats(100, 128, 1), floats(100, 1, 128)]),
    "scatter_reduce-prod": (
        lambda x, i, s: x.scatter_reduce(0, i, s, "prod"),
        lambda: [floats(1000), ints(1000, 30000), floats(30000)],
    ),
    "scatter_reduce-amax": (
        lambda x, i, s: x.scatter_reduce(0, i, s, "amax"),
        lambda: [floats(1000), ints(1000, 30000), floats(30000)],
    ),
    "index_reduce": (
        lambda x, i, s: x.index_reduce(0, i, s, "mean"),
        lambda: [floats(500, 16), ints(500, 2000), floats(2000, 16)],
    ),
    "multinomial": (lambda p: p.multinomial(1000, True), lambda: [rf.rand(20, 1000)]),
    "multinomial-distinct": (lambda p: p.multinomial(500), lambda: [rf.rand(20, 1000)]),
    "unique": (lambda x: x.unique(dim=0, return_inverse=True), lambda: [ints(3, 4000, 8)]),
    "unique-wide": (lambda x: x.unique(dim=0, return_inverse=True), lambda: [ints(3, 4, 8000)]),
    "stft": (
        lambda x, w: rf.stft(x, 256, window=w, return_complex=True),
        lambda: [floats(16000), rf.hann_window(256)],
    ),
    "istft": (
        lambda x, w: rf.istft(rf.view_as_complex(x), 256, window=w),
        lambda: [floats(129, 200, 2), rf.hann_window(256)],
    ),
}


def run(function, inputs, backward):
    with rf.set_backend("reference"), rf.set_grad_enabled(backward):
        result = function(*inputs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if outputs[0].requires_grad:
            wanted = [x for x in inputs if x.requires_grad]
            outputs += rf.autograd.grad(outputs[0], wanted, rf.ones_like(outputs[0]))
    return outputs


def peak_multiple(function, make_inputs, backward):
    """The most memory held at once, over what the inputs and outputs would need in float64."""
    rf.manual_seed(0)
    inputs = make_inputs()
    run(function, inputs, backward)  # imports and plans are not the body's
    tracemalloc.start()
    try:
        outputs = run(function, inputs, backward)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return peak / sum(8 * x.numel() * (1 + x.is_complex()) for x in (*inputs, *outputs))


MOST = 10

# Its graph keeps every product of a feature of one input with a feature of the other.
FORWARD_ONLY = {"bilinear"}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_holds_a_small_multiple_of_its_inputs_and_outputs(name):
    assert peak_multiple(*CALLS[name], backward=False) <= MOST


@pytest.mark.parametrize("name", [name for name in CALLS if name not in FORWARD_ONLY])
def test_its_gradient_does_too(name):
    assert peak_multiple(*CALLS[name], backward=True) <= MOST


def test_the_measure_sees_a_broadcast():
    def differences(x, y):
        return (x[:, None] - y).abs().sum(2)

    assert peak_multiple(differences, lambda: [floats(100, 64), floats(100, 64)], False) > MOST


# These sizes are cut into pieces. Whole numbers keep the sums exact and make ties; a NaN and an
# infinity take their own ways through a maximum.
def whole(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(float)


def with_specials(x):
    x.flat[::1013], x[0, 0] = np.nan, -np.inf
    return x


def indices(high, *shape):
    return np.random.default_rng(shape).integers(high, size=shape)


IN_PIECES = {
    "conv2d": (
        lambda F, x, w: F.conv2d(x, w, None, (2, 1), 3, (1, 2), 2),
        [whole(2, 4, 40, 41), whole(6, 2, 9, 7)],
    ),
    "conv1d-few-windows": (lambda F, x, w: F.conv1d(x, w), [whole(2, 2, 3020), whole(3, 2, 3000)]),
    "conv3d": (
        lambda F, x, w: F.conv3d(x, w, padding=1),
        [whole(1, 2, 16, 17, 18), whole(2, 2, 3, 4, 7)],
    ),
    "max_pool2d": (
        lambda F, x: F.max_pool2d(x, (9, 7), 1, 3, return_indices=True),
        [with_specials(whole(2, 3, 40, 41))],
    ),
    "fractional_max_pool2d": (
        lambda F, x, u: F.fractional_max_pool2d(
            x, 7, 30, return_indices=True, _random_samples=u.detach()
        ),
        [with_specials(whole(2, 3, 40, 41)), indices(8, 2, 3, 2) / 8],
    ),
    "avg_pool1d": (lambda F, x: F.avg_pool1d(x, 128, 3, 5), [whole(2, 3, 2001)]),
    "interpolate": (
        lambda F, x: F.interpolate(x, scale_factor=2, mode="bicubic"),
        [whole(2, 3, 40, 41)],
    ),
    "embedding_bag": (
        lambda F, w, i, s: F.embedding_bag(i, w, mode="sum", per_sample_weights=s),
        [whole(50, 37), indices(50, 40, 100), whole(40, 100)],
    ),
    "embedding_bag-max": (
        lambda F, w, i: F.embedding_bag(i, w, mode="max"),
        [whole(50, 37), indices(50, 40, 100)],
    ),
    "bilinear": (
        lambda F, *x: F.bilinear(*x),
        [whole(3, 100, 20), whole(3, 100, 21), whole(2, 20, 21)],
    ),
    "multilabel_margin_loss": (
        lambda F, x, t: F.multilabel_margin_loss(x, t, reduction="none"),
        [whole(9, 128), indices(129, 9, 128) - 1],
    ),
    "matmul": (lambda F, a, b: a @ b, [whole(2, 1, 4, 1, 3, 5), whole(3, 1, 2, 5, 6)]),
    "unique": (lambda F, x: x.unique(dim=0, return_inverse=True), [indices(300, 40, 300) // 299]),
}


@pytest.mark.parametrize("name", IN_PIECES)
def test_the_pieces_add_up_to_what_torch_gives(name):
    function, arrays = IN_PIECES[name]

    def results(library):
        inputs = [library.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        result = function(library.nn.functional, *inputs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if outputs[0].requires_grad:
            outputs[0].backward(library.tensor(whole(*outputs[0].shape)))
        return [x.detach().numpy() for x in outputs + [x.grad for x in inputs] if x is not None]

    with rf.set_backend("reference"):
        for ours, theirs in zip(results(rf), results(torch), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
