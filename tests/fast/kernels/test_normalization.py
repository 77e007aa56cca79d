"""These kernels round even on small integers, so the oracle judges them."""

import numpy as np
import pytest
from fast.differential import KernelsOnly

from refflow.oracle.bounds.judge import judge
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Input, View, call
from refflow.oracle.targets.backend import KernelTarget

pytestmark = pytest.mark.usefixtures("isa")


def assert_within_bounds(op, kernels, *args, **kwargs):
    case = call(*args, **kwargs).but(op=op, form=op)
    outcome = KernelTarget(KernelsOnly()).run(case)
    assert judge(Truth(case, False), outcome) is None
    assert kernels <= outcome.kernels


def normal(shape, mean=0.0, order=None, requires_grad=True, seed=0):
    """A float32 input whose dims lie in memory in `order`, outermost first."""
    order = order or range(len(shape))
    base = np.random.default_rng(seed).normal(mean, 1, [shape[dim] for dim in order])
    view = View("permute", (tuple(np.argsort(order).tolist()),))
    return Input(base.astype(np.float32), "float32", view, requires_grad)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((2, 40, 7, 7), None),
        ((3, 9, 50, 51), None),
        ((2, 37, 25, 25), (0, 2, 3, 1)),
        ((4, 5, 6, 7), (3, 1, 0, 2)),
        ((100, 21), None),
        ((50, 1), None),
        ((30, 3, 2), None),
    ],
)
def test_batch_norm_and_its_gradients_are_within_bounds(shape, order, training):
    x = normal(shape, mean=100, order=order)
    running = [normal(shape[1:2], mean, requires_grad=False) for mean in (99, 10)]
    weight, bias = normal(shape[1:2], seed=1), normal(shape[1:2], seed=2)
    kernels = {"batch_norm", "batch_norm_backward"} | ({"batch_statistics"} if training else set())
    assert_within_bounds("nn.functional.batch_norm", kernels, x, *running, weight, bias, training)


@pytest.mark.parametrize("given", ["weight", "bias"])
def test_batch_norm_does_without_running_statistics_and_either_parameter(given):
    kernels = {"batch_statistics", "batch_norm", "batch_norm_backward"}
    options = {given: normal((5,)), "training": True}
    x = normal((3, 5, 20))
    assert_within_bounds("nn.functional.batch_norm", kernels, x, None, None, **options)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((5, 3), 1), ((40, 1001), 1), ((300, 70), 0), ((4, 33, 5), 1)]
)
def test_softmax_is_within_bounds_where_exp_would_overflow(op, shape, dim):
    assert_within_bounds(op, {op, f"{op}_backward"}, normal(shape, mean=200), dim)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("odd_one", [np.nan, np.inf, -np.inf])
def test_softmax_notices_nan_and_infinity_in_every_position(op, odd_one):
    rows = np.vstack([np.where(np.eye(37), odd_one, 1), np.full(37, odd_one)])
    assert_within_bounds(op, {op}, Input(rows.astype(np.float32), "float32"), 1)


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("odd_one", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dim", [0, 1])
def test_exponential_sums_notice_nan_and_infinity_along_either_dim(op, odd_one, dim):
    rows = np.vstack([np.where(np.eye(37), odd_one, -np.inf), np.full(37, 3)])
    assert_within_bounds(op, {op}, Input(rows.astype(np.float32), "float32"), dim)


@pytest.mark.parametrize("op", ["var", "std", "logsumexp"])
@pytest.mark.parametrize("dims", [(0,), (2,), (0, 2), (0, 1, 2)])
def test_spreads_are_within_bounds_far_from_zero(op, dims):
    x = normal((9, 70, 67), mean=1e4, order=(1, 0, 2), requires_grad=False)
    assert_within_bounds(op, {op}, x, dims)


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("shape", [(9, 5), (600, 77), (2, 4100)])
@pytest.mark.parametrize("has_weight", [True, False])
def test_norms_of_rows_and_their_gradients_are_within_bounds(op, shape, has_weight):
    parameters = [normal(shape[1:], seed=1) if has_weight else None]
    parameters += [normal(shape[1:], seed=2)] * (op == "layer_norm")
    assert_within_bounds(op, {op, f"{op}_backward"}, normal(shape, 100), shape[1:], *parameters)


@pytest.mark.parametrize("shape", [(5, 12, 23, 29), (40, 6, 3), (300, 60)])
def test_group_norm_and_its_gradients_are_within_bounds(shape):
    weight, bias = normal(shape[1:2], seed=1), normal(shape[1:2], seed=2)
    kernels = {"group_norm", "group_norm_backward"}
    assert_within_bounds("group_norm", kernels, normal(shape, 100), 3, weight, bias)


ACTIVATIONS = "gelu silu mish softplus logsigmoid elu hardsigmoid hardswish leaky_relu hardtanh"


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_an_activation_and_its_gradient_are_one_kernel_each(name):
    x = Input(np.linspace(-30, 30, 1203, dtype=np.float32), "float32", requires_grad=True)
    assert_within_bounds(f"nn.functional.{name}", {name, f"{name}_backward"}, x)
