"""Whatever a plan or a shortcut saves, a call gives what its first, plain run would."""

import itertools

import numpy as np
import pytest
from twins import as_in_torch, assert_same, counting

import refflow as rf
from refflow.core import plan

CHANGING = {
    "add": lambda x, n: x + n,
    "rsub": lambda x, n: n - x,
    "mul_": lambda x, n: x.clone().mul_(n),
    "div": lambda x, n: x / n,
    "floor": lambda x, n: x.div(n, rounding_mode="floor"),
    "sub_ alpha": lambda x, n: x.clone().sub_(x, alpha=n),
    "two numbers": lambda x, n: x.add(n, alpha=2 * n),
    "addcmul": lambda x, n: x.addcmul(x, x, value=n),
    "addcdiv": lambda x, n: x.addcdiv(x, x, value=n),
    "lerp": lambda x, n: x.lerp(x * 2, n),
    "lt": lambda x, n: x < n,
    "eq": lambda x, n: x == n,
    "clamp": lambda x, n: x.clamp(n, max=3),
    "masked_fill": lambda x, n: x.masked_fill(x > 2, n),
    "fill_": lambda x, n: x.clone().fill_(n),
}
NUMBERS = [*np.arange(2.25, 4, 0.25).tolist(), *range(2, 9), -0.5, -7, 300, 1e-9, 6e4, 2, 1, 0, 1e9]


def outcomes(function, x):
    for number in NUMBERS:
        try:
            result = function(x, number)
            yield result.dtype, repr(result.tolist())
        except RuntimeError as error:
            yield str(error)


@pytest.mark.parametrize("name", CHANGING)
def test_a_shared_plan_gives_what_a_plan_of_its_own_would(name, monkeypatch):
    tensors = [rf.arange(1, 6).to(getattr(rf, each)) for each in DTYPES]
    shared = [list(outcomes(CHANGING[name], x)) for x in tensors]
    monkeypatch.setattr("refflow.core.varying.SharedPlans.plan", lambda *_: None)
    assert shared == [list(outcomes(CHANGING[name], x)) for x in tensors]


DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "complex128"]


def test_changing_numbers_and_indices_are_not_planned_again(monkeypatch):
    x, numbers = rf.ones(500, 2), itertools.count(2)

    def work():
        n = next(numbers)
        x.add_(x * (1 / n), alpha=-1 / n)
        x[n] = x[n + 1] / n
        x[n, 0] = 1 / n
        return x[n : n + 3]

    for _ in range(10):
        work()
    monkeypatch.setattr(plan, "traced", None)
    assert all(work().shape == (3, 2) for _ in range(100))


@as_in_torch
def test_a_changing_factor_is_saved_for_each_gradient(library):
    x = counting(library, 3, grad=True)
    sum((x * (n / 4)).sum() for n in range(5, 20)).backward()
    return x.grad


@as_in_torch
def test_a_planned_gradient_is_never_shared_between_passes(library):
    found = []
    for _ in range(4):
        x = counting(library, 2, 3, grad=True)
        (x[0].sum() + x.sign().sum() + x.gather(1, library.tensor([[2], [0]])).sum()).backward()
        found.append(x.grad.add_(1))
    return found


@pytest.mark.parametrize("key", [3, -4, (0, 5), (0, 0, 0), (None, -1), slice(9, 1), (), True])
def test_a_plain_index_does_what_it_does_in_torch(key):
    def code(library):
        x = counting(library, 3, 2)
        seen = x[key]
        x[key] = 0.5
        return seen, seen.stride(), x

    assert_same(code)


@pytest.mark.parametrize("data", [1e300, 2**63, [1, 2.5], [0.1, 2.0], [], [-3, 2**62], 16777217])
def test_a_tensor_of_plain_numbers_is_what_it_is_in_torch(data):
    assert_same(lambda library: library.tensor(data))
