"""An infinity or a NaN reaches only the elements that depend on it."""

import math

import numpy as np
import pytest
import torch

import refflow
from refflow.core.dispatch.backend import BackendUnavailableError

INF, NAN = math.inf, math.nan
SPECIALS = pytest.mark.parametrize("special", [INF, -INF, NAN])


@pytest.fixture(autouse=True, params=["reference", "fast", "cuda"])
def backend(request):
    try:
        chosen = refflow.set_backend(request.param)
    except BackendUnavailableError as error:
        pytest.skip(str(error))
    with chosen:
        yield


def rnn_relu_cell(lib, x, h, w_ih, w_hh):
    return lib.rnn_relu_cell(x, h, w_ih, w_hh, None, None)


def ctc_with_padding(lib, x):
    return lib.nn.functional.ctc_loss(x, lib.tensor([[1], [2]]), (4, 2), (1, 1), reduction="none")


def causal_attention(lib, query, key, value):
    return lib.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def packed_layer(name):
    def function(lib, x, state, *weights):
        hx = list(state) if name == "lstm" else state[0]
        sizes = lib.tensor([3, 2, 2, 1])
        results = getattr(lib, name)(x, sizes, hx, list(weights), False, 1, 0.0, False, True)
        return lib.cat([each.flatten() for each in results])

    rows = {"lstm": 8, "gru": 6}.get(name, 2)
    return function, (8, 1), (2, 2, 3, 2), *[(rows, 1), (rows, 2)] * 2


def segments(reduce):
    lengths = [3, 0, 2, 1]
    return lambda lib, x: lib.segment_reduce(x, reduce, lengths=lib.tensor(lengths)), (6,)


def with_zeros(lib, x, where):
    """Unlike `masked_fill`, this gives the zeros a gradient."""
    return x - x.detach().where(lib.tensor(where).bool(), 0)


def bicubic(lib, x):
    return lib.nn.functional.interpolate(x, x.shape[2:], mode="bicubic")


def sampled(lib, x, grid):
    return lib.nn.functional.grid_sample(x, grid, align_corners=False)


# For each: a function of the library and some tensors, and their shapes.
PROGRAMS = {
    "gradient": (lambda lib, x: lib.gradient(x)[0], (5,)),
    "gradient, second order": (lambda lib, x: lib.gradient(x, edge_order=2)[0], (6,)),
    "cumprod": (lambda lib, x: x.cumprod(0), (6,)),
    "logcumsumexp": (lambda lib, x: x.logcumsumexp(0), (5,)),
    "huber": (lambda lib, x, y: lib.nn.functional.huber_loss(x, y, "none"), (4,), (4,)),
    "smooth_l1": (lambda lib, x, y: lib.nn.functional.smooth_l1_loss(x, y), (4,), (4,)),
    "prelu": (lambda lib, x, weight: x.prelu(weight), (3, 2), (2,)),
    "softshrink": (lambda lib, x: lib.nn.functional.softshrink(x), (6,)),
    "rnn_relu": (rnn_relu_cell, (2, 2), (2, 3), (3, 2), (3, 3)),
    "ctc_loss": (ctc_with_padding, (4, 2, 3)),
    "cdist, p=0": (lambda lib, x, y: lib.cdist(x, y, 0), (2, 2), (3, 2)),
    "householder_product": (lambda lib, x, tau: lib.orgqr(x, tau).detach(), (4, 3), (3,)),
    "ormqr": (lambda lib, x, tau, c: lib.ormqr(x, tau, c).detach(), (3, 2), (2,), (3, 2)),
    "conv_transpose": (
        lambda lib, x, w: lib.conv_transpose1d(x, w, dilation=3, output_padding=2),
        *[(1, 1, 3)] * 2,
    ),
    **{f"packed {name}": packed_layer(name) for name in ("lstm", "gru", "rnn_relu")},
    **{f"segment {reduce}": segments(reduce) for reduce in ("prod", "max", "min")},
    "cholesky_inverse": (lambda lib, x: x.cholesky_inverse(), (3, 3)),
    "cholesky_inverse, upper": (lambda lib, x: x.cholesky_inverse(True), (3, 3)),
    "bicubic at the same size": (bicubic, (1, 1, 3, 4)),
    "cumprod of zeros": (lambda lib, x: with_zeros(lib, x, [0, 0, 1, 0, 1, 0]).cumprod(0), (6,)),
    "causal attention": (causal_attention, *[(1, 1, 4, 2)] * 3),
    "norm of zeros": (lambda lib, x: with_zeros(lib, x, [[0], [1]]).norm(3, 1), (2, 3)),
    "normalize, p=0": (lambda lib, x: lib.nn.functional.normalize(x, 0), (2, 3)),
    "renorm": (lambda lib, x: x.renorm(2, 0, 1), (3, 3)),
    "grid_sample of a volume": (sampled, (1, 1, 2, 2, 2), (1, 1, 2, 3, 3)),
}


def run(lib, function, arrays, cotangent):
    """The result and its gradients, as one vector."""
    inputs = [lib.tensor(each, dtype=lib.float32, requires_grad=True) for each in arrays]
    y = function(lib, *inputs)
    grad = lib.tensor(np.resize(cotangent, tuple(y.shape)), dtype=lib.float32)
    grads = lib.autograd.grad(y, inputs, grad) if y.requires_grad else ()
    return np.concatenate([each.detach().numpy().ravel() for each in (y, *grads)])


@SPECIALS
@pytest.mark.parametrize("name", PROGRAMS)
def test_what_a_special_value_leaves_alone_in_torch_it_leaves_alone_here(name, special):
    function, *shapes = PROGRAMS[name]
    random = np.random.default_rng(0)
    *arrays, cotangent = operands = [random.normal(size=shape) for shape in (*shapes, 12)]
    clean = run(torch, function, arrays, cotangent)
    for array in operands:
        for at in np.ndindex(array.shape):
            usual, array[at] = array[at], special
            actual, expected = (run(lib, function, arrays, cotangent) for lib in (refflow, torch))
            array[at] = usual
            is_independent = expected == clean
            np.testing.assert_allclose(actual[is_independent], clean[is_independent], 1e-4, 1e-5)


@pytest.mark.parametrize("terms", [[2 + 0j, complex(INF, 0.25)], [complex(INF, 0.25), 2 + 1j]])
def test_complex_logcumsumexp_keeps_the_phase_of_an_infinite_term(terms):
    last = refflow.logcumsumexp(refflow.tensor(terms), 0)[1].item()
    assert (last.real, last.imag) == (INF, pytest.approx(0.25))


def test_the_slope_of_a_robust_loss_at_an_infinite_distance_is_that_of_its_straight_part():
    x = refflow.tensor([INF, -INF, 0.5], requires_grad=True)
    refflow.nn.functional.huber_loss(x, refflow.zeros(3), "sum").backward()
    assert x.grad.tolist() == [1, -1, 0.5]


def test_the_gradient_of_cumprod_is_infinite_only_before_an_infinity():
    x = refflow.tensor([1, 2, 3, INF, 5], requires_grad=True)
    x.cumprod(0).sum().backward()
    assert x.grad.tolist() == [INF, INF, INF, 36, INF]


def test_an_infinity_behind_a_zero_reaches_only_that_zeros_gradient_in_cumprod():
    x = refflow.tensor([2, 0, 3, -INF, 5], requires_grad=True)
    x.cumprod(0).sum().backward()
    assert x.grad.tolist() == [1, -INF, 0, 0, 0]


def test_bicubic_resizing_to_the_same_size_is_a_copy():
    x = refflow.tensor([[[[1, INF, 2], [3, 4, -INF]]]])
    assert bicubic(refflow, x).equal(x)


@SPECIALS
def test_a_key_that_a_mask_hides_does_not_reach_the_result(special):
    query, key, value = refflow.randn(3, 1, 2, 5, 4)
    mask = (refflow.arange(5) != 3).expand(5, 5)
    attend = refflow.nn.functional.scaled_dot_product_attention
    expected = attend(query, key, value, mask)
    key[..., 3, 0] = special
    assert attend(query, key, value, mask).equal(expected)


def test_a_nan_query_gives_no_gradient_to_the_values_that_it_does_not_see():
    query, key, value = (refflow.randn(1, 1, 4, 2) for _ in range(3))
    query[..., 1, 0] = NAN
    causal_attention(refflow, query, key, value.requires_grad_()).sum().backward()
    assert value.grad[0, 0, :, 0].isnan().tolist() == [True, True, False, False]


@SPECIALS
def test_the_losers_of_a_segment_get_none_of_its_gradient(special):
    x = refflow.tensor([1.0, 3.0, 2.0], requires_grad=True)
    refflow.segment_reduce(x, "max", lengths=refflow.tensor([3])).backward(
        refflow.tensor([special])
    )
    assert x.grad[::2].tolist() == [0, 0]
