"""What `use_deterministic_algorithms` and `fork_rng` do."""

import math

import pytest

import refflow

MAKERS = {
    "empty": lambda dtype: refflow.empty(2, 3, dtype=dtype),
    "empty_like": lambda dtype: refflow.empty_like(refflow.ones(2, 3).t(), dtype=dtype),
    "empty_strided": lambda dtype: refflow.empty_strided((2, 3), (0, 2), dtype=dtype),
    "empty_permuted": lambda dtype: refflow.empty_permuted((2, 3), (1, 0), dtype=dtype),
    "new_empty": lambda dtype: refflow.ones(1, dtype=dtype).new_empty(5),
    "new": lambda dtype: refflow.ones(1, dtype=dtype).new(5),
    "resize_": lambda dtype: refflow.ones(1, dtype=dtype).resize_(5)[1:],
}


@pytest.fixture(autouse=True)
def usual_switches():
    yield
    refflow.use_deterministic_algorithms(False)
    refflow.utils.deterministic.fill_uninitialized_memory = True


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_deterministic_mode_fills_new_memory(make):
    for name, value in {"int16": 2**15 - 1, "bool": True, "bfloat16": None, "cfloat": None}.items():
        refflow.use_deterministic_algorithms(False)
        make(dtype := getattr(refflow, name))
        refflow.use_deterministic_algorithms(True)
        made = make(dtype)
        assert (made.isnan() if value is None else made == value).all(), name


def test_the_filling_can_be_turned_off():
    refflow.use_deterministic_algorithms(True)
    assert math.isnan(refflow.empty((), requires_grad=True).item())
    refflow.utils.deterministic.fill_uninitialized_memory = False
    with refflow.profiler.profile() as profile:
        refflow.empty((), requires_grad=True)
    assert not profile.events() and refflow.get_deterministic_debug_mode() == 2


@pytest.mark.parametrize(("devices", "is_put_back"), [(None, True), ([0], True), ([], False)])
def test_fork_rng_puts_back_only_the_generators_of_its_devices(devices, is_put_back):
    gpu = refflow.core.random.cuda_generator(0)
    refflow.manual_seed(1)
    with refflow.random.fork_rng(devices):
        refflow.manual_seed(2)
    assert (refflow.initial_seed(), gpu.initial_seed() == 1) == (1, is_put_back)
