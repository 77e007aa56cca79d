import numpy as np
import pytest
import torch
from twins import as_in_torch, assert_both_raise

import refflow

FLOATS = ["float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("seed", [0, 7, 2**40 + 3, -1])
@as_in_torch
def test_uniform_and_integer_draws_are_those_of_torch(lib, seed):
    lib.manual_seed(seed)
    uniform = [lib.rand(700, dtype=getattr(lib, name)) for name in [*FLOATS, "complex64"]]
    integers = [lib.randint(10, (9,)), lib.randint(-5, 2**28, (9,)), lib.randint(0, 2**62, (3, 2))]
    return uniform, integers, lib.randperm(50), lib.randperm(0), lib.rand(1), lib.initial_seed()


@as_in_torch
def test_random_takes_its_bounds_in_every_way(lib):
    lib.manual_seed(2)
    bounds = [(), (5,), (-3, 9), (-5, None)]
    by_name = lib.empty(3).uniform_(**{"from": 2, "to": 4})
    return by_name, [lib.empty(4, dtype=lib.int64).random_(*each) for each in bounds]


@as_in_torch
def test_tensors_fill_in_memory_order(lib):
    lib.manual_seed(1)
    base = lib.zeros(4, 6)
    base[::2, 1::2].uniform_(-3, 5)
    return base, lib.empty(3, 4, 5).permute(2, 0, 1).uniform_(), lib.rand_like(base.t())


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64"])
@pytest.mark.parametrize("size", [1, 5, 15, 16, 37, 1000])
def test_normal_draws_are_those_of_torch_up_to_its_rounding(dtype, size):
    def draw(lib):
        lib.manual_seed(size)
        kind = getattr(lib, dtype)
        gaps = lib.zeros(size, 2, dtype=kind)[:, 0].normal_()
        values = lib.cat([lib.randn(size, dtype=kind), gaps, lib.randn(3, dtype=kind)])
        return values.to(lib.complex128).numpy(), lib.rand(1).item()

    (actual, next_draw), (expected, next_expected) = draw(refflow), draw(torch)
    assert next_draw == next_expected
    # PyTorch rounds an angle of up to 2π to its dtype, and multiplies by a radius of up to 6.
    bound = 2 * np.pi * 6 * torch.finfo(torch.float64 if dtype == "float64" else torch.float32).eps
    np.testing.assert_allclose(actual, expected, torch.finfo(getattr(torch, dtype)).eps, bound)


@as_in_torch
def test_a_generator_of_ones_own_leaves_the_default_alone(lib):
    lib.manual_seed(3)
    own = lib.Generator().manual_seed(4)
    return lib.rand(3, generator=own), lib.rand(3), lib.randperm(5, generator=own)


@pytest.mark.parametrize("drawn", [0, 3, 624, 1000])
@pytest.mark.parametrize("source, target", [(torch, refflow), (refflow, torch), (refflow, refflow)])
def test_the_state_passes_between_libraries(drawn, source, target):
    source.manual_seed(5)
    source.rand(drawn)
    if drawn:
        source.randn(1)  # leaves a spare normal
    state = source.get_rng_state().numpy()
    expected = source.randn(1).item(), source.rand(700).tolist()
    target.manual_seed(6)
    target.set_rng_state(target.tensor(state))
    assert (target.randn(1).item(), target.rand(700).tolist()) == expected


@pytest.mark.parametrize(
    "code",
    [
        lambda lib: lib.empty(2).uniform_(1, 0),
        lambda lib: lib.empty(2).normal_(0, -1),
        lambda lib: lib.rand(2, dtype=lib.int64),
        lambda lib: lib.randint(3, 3, (1,)),
        lambda lib: lib.randint(300, (1,), dtype=lib.uint8),
        lambda lib: lib.randperm(-1),
        lambda lib: lib.set_rng_state(lib.zeros(7, dtype=lib.uint8)),
        lambda lib: lib.set_rng_state(lib.zeros(5056, dtype=lib.uint8)),
    ],
)
def test_impossible_draws_raise(code):
    assert_both_raise(code)
