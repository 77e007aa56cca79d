"""Writes a case's arguments as Python source."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.oracle.case import Input, Named

LONGEST_LITERAL = 32  # An input with more elements is written as the expression that made it.


class Listing(NamedTuple):
    """The lines that run a case, and templates for lines that inspect its outcome."""

    lines: list[str]
    grad: str = "{x}.grad"
    values: str = "{x}"  # An expression that can be indexed, and whose elements have `item`.
    force: str = ""  # A line that makes a lazy framework compute, and so raise any errors.


def literal(value: Any, spell: Callable[[Input | Named], str] = repr) -> str:
    if isinstance(value, Input | Named):
        return spell(value)
    if isinstance(value, np.ndarray):
        return array_literal(value)
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, spell) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("nan", "np.nan").replace("inf", "np.inf")
    if callable(value):  # It is one of Python's built-in types.
        return str(value.__name__)
    return "..." if value is ... else repr(value)


def arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], spell: Callable[[Input | Named], str]
) -> str:
    named = [f"{name}={literal(value, spell)}" for name, value in kwargs.items()]
    return ", ".join([literal(value, spell) for value in args] + named)


def array_literal(array: Array, recipe: str | None = None) -> str:
    if not array.size:
        return f'np.zeros({array.shape}, "{array.dtype}")'
    if recipe and array.size > LONGEST_LITERAL:
        return f'{recipe}.astype("{array.dtype}")'
    return f'np.array({literal(shortest(array))}, "{array.dtype}")'


def shortest(array: Array) -> Any:
    """Returns nested lists of the shortest decimals that round to the array's values."""
    if array.dtype.kind not in "fc":
        return array.tolist()
    kind = float if array.dtype.kind == "f" else complex
    return np.reshape([kind(str(each)) for each in array.flat], array.shape).tolist()


def subscript(key: Sequence[Any]) -> str:
    """Returns the source of a subscript of slices and ellipses, with its brackets."""

    def part(item: Any) -> str:
        if not isinstance(item, slice):
            return literal(item)
        start, stop = ("" if end is None else end for end in (item.start, item.stop))
        return f"{start}:{stop}" + (f":{item.step}" if item.step else "")

    return f"[{', '.join(map(part, key))}]"
