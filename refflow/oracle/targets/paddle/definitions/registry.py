"""The table of Paddle's definitions, and the fillers that give their tensors suitable values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from refflow.oracle.case import Input
from refflow.oracle.cases.inputs import Draw
from refflow.oracle.targets.adapter import Definition

F = "nn.functional."

Function = TypeVar("Function", bound=Callable[..., Any])
Filler = Callable[[Draw, tuple[int, ...], Mapping[str, Any]], Input]

DEFINITIONS: dict[str, Definition] = {}


def defines(paths: str, op: str = "", **values: Filler) -> Callable[[Function], Function]:
    """Registers a function as the definition of Paddle's `paths`. `op` defaults to the first."""

    def register(function: Function) -> Function:
        for path in paths.split():
            DEFINITIONS[path] = Definition(op or paths.split()[0], function, values)
        return function

    return register


def fractions(draw: Draw, shape: tuple[int, ...], arguments: Mapping[str, Any]) -> Input:
    return draw.uniform(shape, 0.05, 0.95)


def below(end: Callable[[Mapping[str, Any]], int]) -> Filler:
    """Returns a filler of indices, whose limit `end` computes from the call's arguments."""
    return lambda draw, shape, arguments: draw.integers(shape, 0, max(end(arguments), 1))


def ints(value: Any, count: int = 1) -> list[int]:
    """Returns sizes or axes as a list. A single number is repeated `count` times."""
    found = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, int) for each in found):
        raise TypeError("a size or an axis is not an integer")
    return found * count if len(found) == 1 else found


def require(condition: object, what: str) -> None:
    if not condition:
        raise NotImplementedError(f"it does not cover {what}")
