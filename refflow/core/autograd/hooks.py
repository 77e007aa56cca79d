"""Ordered collections of hooks, and the handles that remove them."""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Self

Hook = Callable[..., Any]
HookTable = OrderedDict[int, Any]
"""Maps a handle's id to its hook or its flags. A plain `dict` does not support weak references."""

_next_id = itertools.count().__next__


class RemovableHandle:
    """Removes the entries under its `id` when `remove()` is called or a `with` block ends."""

    def __init__(
        self, hooks_dict: HookTable, *, extra_dict: HookTable | list[HookTable] | None = None
    ) -> None:
        self.id = _next_id()
        while self.id in hooks_dict:  # Unpickled hooks have ids from another process.
            self.id = _next_id()
        extras = [extra_dict] if isinstance(extra_dict, dict) else extra_dict or []
        self._tables = [weakref.ref(table) for table in (hooks_dict, *extras)]

    def _living_tables(self) -> list[HookTable]:
        return [table for reference in self._tables if (table := reference()) is not None]

    def remove(self) -> None:
        for table in self._living_tables():
            table.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __getstate__(self) -> tuple[Any, ...]:
        """Returns the table, the id and the extra tables, in PyTorch's pickle format."""
        first, *others = self._living_tables() or [OrderedDict()]
        return first, self.id, tuple(others)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if isinstance(state[0], int):  # This is the format of release 0.1.0.
            self.id, tables = state
        else:
            self.id, tables = state[1], [state[0], *(state[2] or () if state[2:] else ())]
        self._tables = [weakref.ref(table) for table in tables if table is not None]


def add_hook(
    table: HookTable, hook: Hook, prepend: bool = False, *noted_in: HookTable | None
) -> RemovableHandle:
    """Adds a hook to `table`, and sets the hook's id to True in each table of `noted_in`.

    Entries of `noted_in` that are None are skipped.
    """
    if not callable(hook):
        raise TypeError(f"a hook must be callable, but got {hook!r}")
    notes = [each for each in noted_in if each is not None]
    handle = RemovableHandle(table, extra_dict=notes)
    table[handle.id] = hook
    table.move_to_end(handle.id, last=not prepend)
    for each in notes:
        each[handle.id] = True
    return handle


class Hooks:
    def __init__(self) -> None:
        self.by_id: HookTable = OrderedDict()

    def add(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return add_hook(self.by_id, hook, prepend)

    def __iter__(self) -> Iterator[Hook]:
        # Iterate over a copy, since a hook may remove itself.
        return iter(list(self.by_id.values()))
