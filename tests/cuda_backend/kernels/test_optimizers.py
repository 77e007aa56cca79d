"""The multi-tensor optimizer steps against the reference."""

import numpy as np
import pytest
from cuda_backend.exact import values_of

import refflow
from refflow import optim
from refflow.core.dispatch.backend import load
from refflow.ops import optimizer_steps

pytestmark = pytest.mark.usefixtures("gpu")

OPTIMIZERS = [
    ("sgd", lambda x: optim.SGD(x, 0.1, maximize=True)),
    ("sgd", lambda x: optim.SGD(x, 0.1, momentum=0.9, dampening=0.2, weight_decay=0.1)),
    ("sgd", lambda x: optim.SGD(x, 0.1, momentum=0.9, nesterov=True)),
    ("adam", lambda x: optim.AdamW(x, 0.1)),
    ("adam", lambda x: optim.Adam(x, 0.1, betas=(0.8, 0.5), amsgrad=True)),
    ("adamax", optim.Adamax),
    ("nadam", optim.NAdam),
    ("radam", optim.RAdam),
    ("adagrad", optim.Adagrad),
    ("adadelta", optim.Adadelta),
    ("rmsprop", optim.RMSprop),
    ("rmsprop", lambda x: optim.RMSprop(x, momentum=0.5, centered=True)),
    ("rprop", optim.Rprop),
    ("asgd", lambda x: optim.ASGD(x, t0=2)),
]


def stepped(make, shapes, dtype, device, steps):
    """All parameters and state. One parameter has gaps, and one gradient is transposed."""
    rng = np.random.default_rng(0)

    def drawn(*shape):
        return refflow.tensor(rng.standard_normal(shape), dtype=dtype, device=device)

    parameters = [drawn(3, 4), drawn(10)[::2], *(drawn(*shape) for shape in shapes)]
    optimizer = make(parameters)
    for _ in range(steps):
        for each in parameters:
            each.grad = drawn(*each.shape)
        parameters[0].grad = drawn(4, 3).t()
        optimizer.step()
    state = [x for each in optimizer.state.values() for x in each.values()]
    return np.concatenate([values_of(x).ravel() for x in [*parameters, *state]])


def assert_steps_agree(make, shapes, dtype, steps):
    with refflow.set_backend("reference"):
        expected = stepped(make, shapes, dtype, "cpu", steps)
    found = stepped(make, shapes, dtype, "cuda", steps)
    bound = 4 * steps * refflow.finfo(dtype).eps  # a few roundings a step, of numbers near 1
    np.testing.assert_allclose(found, expected, rtol=bound, atol=bound)


def test_every_step_has_a_kernel_and_a_case_here():
    steps = {x.name for x in load("cuda").kernels if x.body.__module__ == optimizer_steps.__name__}
    assert steps == {f"{name}_step" for name, _ in OPTIMIZERS}


@pytest.mark.parametrize(("name", "make"), OPTIMIZERS, ids=[name for name, _ in OPTIMIZERS])
def test_parameters_and_state_move_as_on_the_reference(name, make):
    assert_steps_agree(make, [(), (0,)], refflow.float64, steps=7)


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.bfloat16], ids=str)
def test_more_parameters_than_one_launch_takes(dtype):
    shapes = [(5000,), *[(n,) for n in range(70)], (2048,)]
    assert_steps_agree(lambda x: optim.AdamW(x, 0.5), shapes, dtype, steps=2)
