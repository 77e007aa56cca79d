"""The generators of tensors on `device="cuda"`, one to a GPU. They can be seeded without one."""

from __future__ import annotations

from collections.abc import Iterable

from refflow.core.random import cuda_generator, seed_gpus
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import Device
from refflow.cuda.gpus import device_count, index_of


def manual_seed(seed: int) -> None:
    """Seeds the current GPU alone."""
    cuda_generator(index_of(None)).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    seed_gpus(seed)


def seed() -> None:
    cuda_generator(index_of(None)).seed()


def seed_all() -> None:
    seed()
    seed_gpus(initial_seed())


def initial_seed() -> int:
    return cuda_generator(index_of(None)).initial_seed()


def get_rng_state(device: Device = "cuda") -> Tensor:
    return cuda_generator(index_of(device)).get_state()


def set_rng_state(new_state: Tensor, device: Device = "cuda") -> None:
    cuda_generator(index_of(device)).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
