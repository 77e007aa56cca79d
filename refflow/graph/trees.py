"""Arguments and results, taken apart into their tensors and the structure around those."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Container, Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from refflow.core.dispatch.op import FUNCTION_TYPES
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import device
from refflow.core.tensor.dtypes import dtype

Tree = Any
"""Nested tuples that start with their kind. Equal trees stand for equal structures."""

_LEAF, _ATOM, _SAME, _OBJECT = ("leaf",), "atom", "same", "object"
_ATOMS = int, float, complex, str, bytes, type(None), type(...), range, np.generic
ATOMS = *_ATOMS, dtype, device, Enum
_SHARED = type, *FUNCTION_TYPES, types.BuiltinFunctionType, types.ModuleType
_DATA = tuple, list, Mapping, slice, types.MethodType, partial


class Same:
    """An object that is equal to itself alone."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class OpaqueError(TypeError):
    """An object cannot be taken apart and put together again."""


def is_data(value: Any) -> bool:
    """Whether an argument matters for what it holds, and not for who it is."""
    return isinstance(value, _DATA) or dataclasses.is_dataclass(value)


def insides(value: Any) -> Any:
    """A container itself, or an object's attributes."""
    return value if isinstance(value, tuple | list | dict) else vars(value)


def containers_in(value: Any, opens: Callable[[Any], bool]) -> Iterator[Any]:
    """The lists, dicts and objects that `flatten` looks into, as far as code can change them."""
    if isinstance(value, (Tensor, *ATOMS, *_SHARED)) or not opens(value):
        return
    if isinstance(value, tuple | list | dict) or hasattr(value, "__dict__"):
        yield from [] if isinstance(value, tuple) else [value]
        held = insides(value)
        for each in held.values() if isinstance(held, dict) else held:
            yield from containers_in(each, opens)


def flatten(
    value: Any,
    leaves: list[Any],
    opens: Callable[[Any], bool] = is_data,
    kept: Container[int] = (),
) -> Tree:
    """Appends to `leaves` the tensors in `value`, and the objects whose ids are `kept`.

    Any other object is looked into if it `opens`.
    """
    kind = type(value)
    if isinstance(value, Tensor) or (kept and id(value) in kept):
        leaves.append(value)
        return _LEAF
    if kind is tuple or (kind is list and opens(value)):
        return kind, *[flatten(each, leaves, opens, kept) for each in value]
    if isinstance(value, ATOMS):  # 0.0 == -0.0, and NaN differs from itself
        is_tricky = isinstance(value, float | complex | np.inexact)
        return _ATOM, kind, repr(value) if is_tricky else value, _Unseen(value)
    if isinstance(value, _SHARED) or not opens(value):
        return _SAME, Same(value)
    if kind is dict:
        return dict, *[flatten(each, leaves, opens, kept) for each in value.items()]
    if isinstance(recipe := _recipe(value), str):  # the name of a singleton
        return _SAME, Same(value)
    parts = [tuple(x) if isinstance(x, Iterator) else x for x in recipe]
    return _OBJECT, flatten(tuple(parts), leaves, opens, kept)


def _recipe(value: Any) -> Any:
    """How pickle would make it."""
    if type(value) is types.MethodType:
        return types.MethodType, (value.__func__, value.__self__)
    if type(value) is types.MappingProxyType:
        return types.MappingProxyType, (dict(value),)
    try:
        return value.__reduce_ex__(4)
    except Exception as error:
        raise OpaqueError(type(value).__name__) from error


class _Unseen:
    """A part of a tree that comparisons pass over."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


def rebuild(tree: Tree, leaves: Iterator[Any]) -> Any:
    """The structure that `flatten` saw, around other leaves."""
    if tree is _LEAF:
        return next(leaves)
    if tree[0] is _ATOM or tree[0] is _SAME:
        return tree[-1].value
    kind, *parts = tree
    if kind is _OBJECT:  # as `copy.copy` does it
        return copy._reconstruct(None, None, *rebuild(parts[0], leaves))  # type: ignore[attr-defined]
    return kind([rebuild(each, leaves) for each in parts])
