import numpy as np
import pytest
from fast.differential import on_kernels, on_reference, tensor_of, values

import refflow
from refflow import optim
from refflow._fast.kernels.table import STEPS

pytestmark = pytest.mark.usefixtures("isa")

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {}),
    ("Adamax", {}),
    ("NAdam", {}),
    ("RAdam", {}),
    ("Adagrad", {}),
    ("Adadelta", {}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Rprop", {}),
    ("ASGD", {"t0": 2}),
]
COUNT = 7  # of steps: RAdam changes its rule at the sixth
ROUNDINGS = 8  # in a step of any rule, at most


def trained(name, settings, dtype, shapes):
    """Parameters and gradients lie between 1 and 2, so that nothing cancels."""
    draw = np.random.default_rng(0).uniform
    parameters = [tensor_of(draw(1, 2, shape), dtype) for shape in shapes]
    parameters[-1] = parameters[-1][:, ::2]  # one has gaps, and its gradient is transposed
    optimizer = getattr(optim, name)(parameters, lr=0.01, **settings)
    for _ in range(COUNT):
        for each in parameters:
            each.grad = tensor_of(draw(1, 2, each.shape), dtype)
        parameters[-1].grad = tensor_of(draw(1, 2, parameters[-1].shape[::-1]), dtype).t()
        optimizer.step()
    state = [x for own in optimizer.state.values() for x in own.values()]
    return [*parameters, *state]


def assert_agrees(name, settings, dtype, shapes, tolerance):
    runs = (run(trained, name, settings, dtype, shapes) for run in (on_kernels, on_reference))
    for actual, expected in zip(*runs, strict=True):
        np.testing.assert_allclose(values(actual), values(expected), rtol=tolerance)


def test_every_step_is_tried_here():
    assert {step.name for step in STEPS} <= {f"{name.lower()}_step" for name, _ in SETTINGS}


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64])
def test_steps_agree_within_their_roundings(name, settings, dtype):
    tolerance = COUNT * ROUNDINGS * refflow.finfo(dtype).eps
    assert_agrees(name, settings, dtype, [(), (0, 3), (700,), (5, 9)], tolerance)


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float16, refflow.bfloat16])
def test_threads_share_the_parameters_and_16_bit_floats_round_once(dtype):
    tolerance = max(
        refflow.finfo(dtype).eps, COUNT * ROUNDINGS * refflow.finfo(refflow.float32).eps
    )
    shapes = [(33_001,), (3,), (200, 170), (5, 9)]
    assert_agrees("SGD", {"momentum": 0.5}, dtype, shapes, tolerance)
