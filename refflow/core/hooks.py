"""Ordered collections of callbacks that their owners can remove again."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

_next_id = itertools.count().__next__


class Hooks:
    def __init__(self) -> None:
        self.by_id: dict[int, Callable[..., Any]] = {}

    def add(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        if not callable(hook):
            raise TypeError(f"a hook must be callable, but got {hook!r}")
        handle = RemovableHandle(self)
        entry = {handle.id: hook}
        self.by_id = entry | self.by_id if prepend else self.by_id | entry
        return handle

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter(list(self.by_id.values()))  # a hook may remove itself


class RemovableHandle:
    """Removes a hook on `remove()`, or at the end of a `with` block."""

    def __init__(self, hooks: Hooks) -> None:
        self.id = _next_id()
        self._hooks = weakref.ref(hooks)

    def remove(self) -> None:
        if (hooks := self._hooks()) is not None:
            hooks.by_id.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
