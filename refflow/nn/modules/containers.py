"""Modules that hold others in a row."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from refflow.nn.modules.module import Module


class _Row(Module):
    """Children that can be used as a list. They are named by their position unless given names."""

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} modules")
        return list(self._modules)[index]

    def _renumber(self, modules: Iterable[Module]) -> None:
        modules = list(modules)
        self._modules.clear()
        self.extend(modules)

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name_at(index), module)

    def __delitem__(self, index: int | slice) -> None:
        remaining = list(self)
        del remaining[index]
        self._renumber(remaining)

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    __iadd__ = extend

    def insert(self, index: int, module: Module) -> Self:
        if not isinstance(module, Module):
            raise TypeError(f"insert(): expected a Module, not {type(module).__name__}")
        modules = list(self)
        self._renumber([*modules[:index], module, *modules[index:]])
        return self

    def pop(self, key: int) -> Module:
        removed: Module = getattr(self, self._name_at(key))
        del self[key]
        return removed


class Sequential(_Row):
    """Feeds each module's output to the next. Give it the modules, or a dict of named ones."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(dict(list(self._modules.items())[index]))
        return self._modules[self._name_at(index)]

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Row):
    """A list whose modules are registered. It has no `forward`."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(list(self)[index])
        return self._modules[self._name_at(index)]

    def _child_reprs(self) -> list[str]:
        """Neighbours that print alike are shown once."""
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            end = start + len(list(run)) - 1
            lines.append(
                f"({start}-{end}): {end - start + 1} x {text}"
                if end > start
                else f"({start}): {text}"
            )
            start = end + 1
        return lines
