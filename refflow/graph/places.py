"""Places in the program's Python state. Each is read and written as `holder[key]`."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from refflow.graph.trees import ATOMS, insides

GONE = object()
MISSING = LookupError, AttributeError, ValueError, TypeError
"""What a holder raises for a place that is no longer there."""

BULK = set, bytearray, np.ndarray
"""These have no places in them: they are compared as a whole."""


class Place(NamedTuple):
    holder: Any
    key: Any
    value: Any  # as the capture found it
    name: str  # of its variable or attribute, with a "[]" for each subscript after that

    @property
    def path(self) -> Hashable:
        """Equal in two captures for the same place, whatever it holds."""
        holder = self.holder
        if isinstance(holder, Inside):
            return holder.path, self.key
        return id(holder.owner if isinstance(holder, Attributes) else holder), self.key

    def now(self) -> Any:
        try:
            return self.holder[self.key]
        except MISSING:
            return GONE


@dataclass(eq=False, slots=True)
class Attributes:
    """Makes an object a holder."""

    owner: Any

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):  # a slot or a cell that is empty
            return GONE

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


class Own(Attributes):
    """A class as the holder of what it defines itself."""

    def __getitem__(self, name: str) -> Any:
        return vars(self.owner)[name]


class InContext(Attributes):
    """A `ContextVar` as the holder of its value."""

    def __getitem__(self, name: str) -> Any:
        return self.owner.get(GONE)

    def __setitem__(self, name: str, value: Any) -> None:
        self.owner.set(value)


class Inside:
    """Whichever container is in a place, so that a new one of like content is as good."""

    __slots__ = ("holder", "key", "kind", "path")

    def __init__(self, place: Place) -> None:
        self.holder, self.key = place.holder, place.key
        self.kind, self.path = type(place.value), place.path

    def _current(self) -> Any:
        if type(value := self.holder[self.key]) is not self.kind:
            raise TypeError
        return insides(value)

    def __getitem__(self, key: Any) -> Any:
        return self._current()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._current()[key] = value

    def __len__(self) -> int:
        return len(self._current())

    def __iter__(self) -> Iterator[Any]:
        yield from self._current()


@dataclass(eq=False, slots=True)
class Switches:
    """Of an optimizer's numbers, a graph depends only on which are 0."""

    group: dict[str, Any]

    def __getitem__(self, key: str) -> bool:
        return bool(self.group[key])


def attributes_of(value: Any) -> Any:
    """As a holder. Those of a `threading.local` differ with the thread that asks."""
    return Attributes(value) if isinstance(value, threading.local) else vars(value)


def is_unchanged(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_unchanged, old, new))
    if isinstance(old, MethodType):
        return bool(old == new)
    return isinstance(old, ATOMS) and old == new and repr(old) == repr(new)


def content_of(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return frozenset(value) if isinstance(value, set) else bytes(value)
