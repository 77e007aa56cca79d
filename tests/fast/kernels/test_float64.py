"""The kernels that are compiled in both precisions, in float64."""

import pytest
from fast.differential import assert_close, random, with_gradients

import refflow
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")
IMAGE = 3, 18, 13, 21
# Each has a function and the shapes of its operands.
CASES = {
    "matmul": (lambda a, b: a @ b.mT, (2, 67, 300), (131, 300)),
    "matvec": (lambda a, b, c: c @ a @ b, (300, 131), (131,), (2, 300)),
    "tiny matmul": (lambda a, b: a.mT @ b, (500, 3, 4), (500, 3, 2)),
    "convolution": (lambda *x: F.conv2d(*x, padding=1), IMAGE, (7, 18, 3, 3), (7,)),
    "strided convolution": (lambda *x: F.conv2d(*x, None, 2, 2), IMAGE, (7, 18, 3, 5)),
    "depthwise": (lambda *x: F.conv2d(*x, None, 2, 1, groups=18), IMAGE, (18, 1, 3, 3)),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(-1), IMAGE),
    "logsumexp": (lambda x: x.logsumexp(-1), (50, 301)),
    "variance": (lambda x: x.var(1).sum(-1) + x.std((1, 3)), IMAGE),
    "layer norm": (lambda x, w, b: F.layer_norm(x, [21], w, b), IMAGE, (21,), (21,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 3, w, b), IMAGE, (18,), (18,)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (18,), (18,)),
    "attention": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        *[(1, 2, 70, 19)] * 3,
    ),
    "max pooling": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE),
    "wide max pooling": (lambda x: F.max_pool2d(x, (5, 10), padding=2), IMAGE),
    "average pooling": (lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGE),
    "resizing": (lambda x: F.interpolate(x, (20, 9), mode="bicubic"), IMAGE),
    "patches": (lambda x: F.unfold(x, 3), IMAGE),
    "cross entropy": (lambda x: F.cross_entropy(x, refflow.arange(50)), (50, 70)),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_have_the_precision_of_float64(name):
    function, *shapes = CASES[name]
    operands = [random(*shape, dtype=refflow.float64, seed=at) for at, shape in enumerate(shapes)]
    assert_close(with_gradients(function), *(x.requires_grad_() for x in operands), roundings=32)
    if shapes[0] == IMAGE:
        operands[0] = operands[0].detach().contiguous(memory_format=refflow.channels_last)
        assert_close(
            with_gradients(function), *(x.requires_grad_() for x in operands), roundings=32
        )


@pytest.mark.parametrize("dim", [0, 1])
def test_a_variance_loses_nothing_to_an_outlier_or_an_offset(dim):
    x = random(20_000, 2, dtype=refflow.float64) + 1e3
    x[0] = 1e9
    assert_close(lambda x: x.var(dim), x.t().contiguous() if dim else x, roundings=256)
