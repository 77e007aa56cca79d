"""The generator of tensors on `device="cuda"`. It can be seeded with or without a GPU."""

from __future__ import annotations

from collections.abc import Iterable

from refflow.core.devices import Device
from refflow.core.random import cuda_generator
from refflow.core.tensor import Tensor


def manual_seed(seed: int) -> None:
    cuda_generator.manual_seed(int(seed))


def seed() -> None:
    cuda_generator.seed()


def initial_seed() -> int:
    return cuda_generator.initial_seed()


def get_rng_state(device: Device = "cuda") -> Tensor:
    return cuda_generator.get_state()


def set_rng_state(new_state: Tensor, device: Device = "cuda") -> None:
    cuda_generator.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for state in new_states:
        set_rng_state(state)


manual_seed_all, seed_all = manual_seed, seed
