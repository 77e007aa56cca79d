"""Small whole programs of many kinds, written as their users would write them.

Each function prepares its data and returns one step of its work. Random numbers that a program
draws itself are the same on both sides, because both start from one seed.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from racing.framework import torch
from racing.kit import Kit

Step = Callable[[], Any]
PROGRAMS: dict[str, tuple[Callable[[Kit], Step], float]] = {}


def program(tolerance: float = 1e-4) -> Callable[[Callable[[Kit], Step]], Callable[[Kit], Step]]:
    def register(prepare: Callable[[Kit], Step]) -> Callable[[Kit], Step]:
        PROGRAMS[prepare.__name__] = prepare, tolerance
        return prepare

    return register


def minimizing(loss: Step, parameters: Iterable[Any], lr: float = 1e-4) -> Step:
    """Returns a step of Adam on the loss."""
    optimizer = torch.optim.Adam(parameters, lr=lr)

    def step() -> Any:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def mlp(kit: Kit, *widths: int, activation: Any = torch.nn.ReLU) -> Any:
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs), activation()]
    return kit.load(torch.nn.Sequential(*layers[:-1]))
