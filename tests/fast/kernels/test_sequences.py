import numpy as np
import pytest
from fast.differential import Guarded

import refflow
from refflow import nn, oracle
from refflow.core.dispatch.backend import using
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")


def checked(function):
    """The kernels that ran, each of which stayed within the oracle's bounds and its memory."""
    refflow.manual_seed(0)
    with using(Guarded()), oracle.shadow() as counts:
        result = function()
        result.backward(refflow.randn(result.shape).to(result.dtype))
    return counts


def normal(*shape):
    return refflow.randn(shape, requires_grad=True)


ATTENTION = {
    "causal": lambda: (
        normal(1, 2, 101, 20),
        normal(1, 2, 77, 20),
        normal(1, 2, 77, 9),
        None,
        0,
        True,
    ),
    "heads in the features": lambda: [normal(2, 50, 3, 32).transpose(1, 2) for _ in range(3)],
    "one query": lambda: (normal(2, 1, 32), normal(2, 37, 32), normal(2, 37, 32)),
    "shared keys, by columns": lambda: (normal(3, 2, 5), normal(5, 19).T, normal(7, 19).T),
    "a mask of bools": lambda: (
        *[normal(2, 2, 9, 8) for _ in range(3)],
        refflow.rand(2, 1, 9, 9) < 0.2,
    ),
    "a mask of floats": lambda: (*[normal(2, 9, 8) for _ in range(3)], normal(9, 1).T),
    "bfloat16": lambda: [normal(2, 9, 8).bfloat16() for _ in range(3)],
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_and_its_gradients_are_within_their_bounds(name):
    counts = checked(lambda: F.scaled_dot_product_attention(*ATTENTION[name]()))
    assert counts["attention"] == counts["attention_backward"] == 1


@pytest.mark.parametrize(("batch", "width"), [(1, 3), (51, 37)])
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.GRU, {}),
        (nn.GRU, {"bias": False}),
        (nn.LSTM, {}),
    ],
)
def test_a_whole_sequence_is_one_kernel_each_way(layer, options, batch, width):
    def run():
        state = normal(1, batch, width)
        outputs, last = layer(5, width, **options)(
            normal(4, batch, 5), (state, -state) if layer is nn.LSTM else state
        )
        return outputs + last[-1]

    counts, name = checked(run), f"{layer.__name__.lower()}_scan"
    assert counts[name] == counts[f"{name}_backward"] == 1


def test_the_number_of_threads_changes_no_bit():
    def run(threads):
        refflow.set_num_threads(threads)
        refflow.manual_seed(0)
        x, lstm = normal(2, 150, 64), nn.LSTM(64, 96)
        y = lstm(F.scaled_dot_product_attention(x, x, x, is_causal=True))[0]
        y = F.conv2d(y.view(2, 30, 15, 32), normal(40, 30, 3, 3))
        return y.detach().numpy(), refflow.autograd.grad(y.square().sum(), x)[0].numpy()

    before = refflow.get_num_threads()
    try:
        with refflow.set_backend("fast"):
            np.testing.assert_equal(run(1), run(3))
    finally:
        refflow.set_num_threads(before)
