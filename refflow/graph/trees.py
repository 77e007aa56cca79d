"""Arguments and results, taken apart into their tensors and the structure around those."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np

from refflow.core.devices import device
from refflow.core.dtypes import dtype
from refflow.core.tensor import Tensor

Tree = Any
"""Nested tuples that start with their kind. Equal trees stand for equal structures."""

_TENSOR, _ATOM, _SAME, _OBJECT = ("tensor",), "atom", "same", "object"
_ATOMS = int, float, complex, str, bytes, type(None), type(...), range, np.generic
ATOMS = *_ATOMS, dtype, device, Enum
_SHARED = type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType


class Same:
    """An object that is equal to itself alone."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def is_data(value: Any) -> bool:
    """Whether an argument matters for what it holds, and not for who it is."""
    return isinstance(value, tuple | list | Mapping | slice) or dataclasses.is_dataclass(value)


def flatten(value: Any, tensors: list[Tensor], opens: Callable[[Any], bool] = is_data) -> Tree:
    """Appends the tensors in `value` to `tensors`. An object is looked into if it `opens`."""
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return _TENSOR
    if isinstance(value, ATOMS):  # 0.0 == -0.0, and NaN differs from itself
        is_tricky = isinstance(value, float | complex | np.inexact)
        return _ATOM, kind, repr(value) if is_tricky else value, _Unseen(value)
    if kind is not tuple and (isinstance(value, _SHARED) or not opens(value)):
        return _SAME, Same(value)
    if kind is tuple or kind is list:
        return kind, *[flatten(each, tensors, opens) for each in value]
    if kind is dict:
        return dict, *[flatten(each, tensors, opens) for each in value.items()]
    recipe = [list(x) if isinstance(x, Iterator) else x for x in value.__reduce_ex__(4)]
    return _OBJECT, flatten(recipe, tensors, opens)


class _Unseen:
    """A part of a tree that comparisons pass over."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


def rebuild(tree: Tree, tensors: Iterator[Tensor]) -> Any:
    """The structure that `flatten` saw, around other tensors."""
    if tree is _TENSOR:
        return next(tensors)
    kind, *parts = tree
    if kind is _ATOM or kind is _SAME:
        return parts[-1].value
    if kind is _OBJECT:  # as `copy.copy` does it
        return copy._reconstruct(None, None, *rebuild(parts[0], tensors))  # type: ignore[attr-defined]
    return kind([rebuild(each, tensors) for each in parts])
