"""Modules that hold other modules, or parameters, as a list or a dictionary does."""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from refflow.core.tensor import Tensor
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter, is_lazy


def _position(index: int, length: int) -> int:
    if not -length <= operator.index(index) < length:
        raise IndexError(f"index {index} is out of range for {length} items")
    return operator.index(index) % length


class _Row(Module):
    """A list of child modules. They are named by their position unless they are given names."""

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def _name_at(self, index: int) -> str:
        return next(itertools.islice(self._modules, _position(index, len(self)), None))

    def _renumber(self, modules: Iterable[Module]) -> None:
        modules = list(modules)
        self._modules.clear()
        self.__iadd__(modules)

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name_at(index), module)

    def __delitem__(self, index: int | slice) -> None:
        remaining = list(self)
        del remaining[index]
        self._renumber(remaining)

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        if not isinstance(module, Module):
            raise TypeError(f"insert(): expected a Module, not {type(module).__name__}")
        modules = list(self)
        self._renumber([*modules[:index], module, *modules[index:]])
        return self

    def pop(self, key: int | slice) -> Any:
        removed = self[key]
        del self[key]
        return removed

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._slice(index)
        return self._modules[self._name_at(index)]

    def _slice(self, index: slice) -> Self:
        return type(self)(list(self)[index])


class Sequential(_Row):
    """Feeds each module's output to the next. It takes the modules, or a dict of named modules."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)

    def _slice(self, index: slice) -> Self:
        return type(self)(OrderedDict(list(self._modules.items())[index]))

    def extend(self, sequential: Iterable[Module]) -> Self:
        return self.__iadd__(sequential)

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            raise ValueError(f"only a Sequential can be added to one, not {type(other).__name__}")
        return Sequential(*self, *other)

    def __mul__(self, other: int) -> Sequential:
        """Repeats the same modules, so their weights are shared."""
        if operator.index(other) <= 0:
            raise ValueError(f"a Sequential can be repeated once or more, not {other} times")
        return Sequential(*list(self) * other)

    __rmul__ = __mul__

    def __imul__(self, other: int) -> Self:
        return self.extend(list(self * other)[len(self) :])

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Row):
    """A list whose modules are registered as children. It has no `forward`."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def extend(self, modules: Iterable[Module]) -> Self:
        return self.__iadd__(modules)

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])

    def _child_reprs(self) -> list[str]:
        """Returns the children's reprs, with consecutive equal ones shown only once."""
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


class _Keyed(Module):
    """Provides a dictionary's methods, based on `__iter__`, `__len__` and access by key."""

    def _names(self) -> dict[str, Any]:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._names())

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __contains__(self, key: str) -> bool:
        return key in self._names()

    def keys(self) -> Iterable[str]:
        return self._names().keys()

    def clear(self: Any) -> None:
        for key in list(self):
            del self[key]

    def pop(self: Any, key: str) -> Any:
        removed = self[key]
        del self[key]
        return removed

    def _update(self: Any, entries: Any) -> None:
        for key, value in entries.items() if isinstance(entries, Mapping | _Keyed) else entries:
            self[key] = value


class ModuleDict(_Keyed):
    """A dictionary whose modules are registered, in the order in which they were added."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        if modules is not None:  # In a subclass, `update` may mean something else.
            self.update(modules)

    def _names(self) -> dict[str, Any]:
        return self._modules

    def __getitem__(self, key: str) -> Any:
        return self._modules[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        del self._modules[key]

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._modules.items()

    def values(self) -> Iterable[Any]:
        return self._modules.values()

    def update(self, modules: Any) -> None:
        self._update(modules)


class Container(Module):
    """A deprecated way to build a `Module` from named children."""

    def __init__(self, **kwargs: Module) -> None:
        super().__init__()
        for name, module in kwargs.items():
            self.add_module(name, module)


def _trained(value: Any) -> Any:
    is_plain = isinstance(value, Tensor) and not isinstance(value, Parameter)
    return Parameter(value) if is_plain else value


def _summary(value: Any, by_class: bool = False) -> str:
    if not isinstance(value, Tensor) or is_lazy(value):
        return f"Object of type: {type(value).__name__}"
    device = f" ({value.device})" if value.is_cuda else ""
    size = "x".join(map(str, value.shape))
    kind = value.type() if by_class else value.dtype
    return f"Parameter containing: [{kind} of size {size}{device}]"


class ParameterList(Module):
    """A list in which tensors become registered parameters. Other values are kept as they are."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self._size = 0
        self.extend(() if values is None else values)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(list(self)[index])
        return getattr(self, str(_position(index, len(self))))

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, str(_position(index, len(self))), _trained(value))

    def append(self, value: Any) -> Self:
        setattr(self, str(len(self)), _trained(value))
        self._size += 1
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        if isinstance(values, Tensor):
            raise TypeError("a ParameterList takes a list of tensors, not one tensor")
        for value in list(values):
            self.append(value)
        return self

    __iadd__ = extend

    def extra_repr(self) -> str:
        return "\n".join(f"  ({index}): {_summary(value)}" for index, value in enumerate(self))


class ParameterDict(_Keyed):
    """A dictionary in which tensors become registered parameters.

    The entries of a plain `dict` are added in sorted order. Other mappings keep their own order.
    """

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self._keys: dict[str, None] = {}
        if parameters is not None:
            self.update(parameters)

    def _names(self) -> dict[str, Any]:
        return self._keys

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, _trained(value))
        self._keys[key] = None

    def __delitem__(self, key: str) -> None:
        del self._keys[key]
        delattr(self, key)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._keys)

    def items(self) -> Iterable[tuple[str, Any]]:
        return [(key, self[key]) for key in self]

    def values(self) -> Iterable[Any]:
        return [self[key] for key in self]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        if not self._keys:
            raise KeyError("popitem(): the ParameterDict is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def update(self, parameters: Any) -> None:
        is_unordered = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        self._update(sorted(parameters.items()) if is_unordered else parameters)

    def copy(self) -> ParameterDict:
        return ParameterDict(self)

    def fromkeys(self, keys: Iterable[str], default: Any = None) -> ParameterDict:
        return ParameterDict((key, default) for key in keys)

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __or__(self, other: Any) -> ParameterDict:
        return self.copy().__ior__(other)

    def __ror__(self, other: Any) -> ParameterDict:
        return ParameterDict(other).__ior__(self)

    def extra_repr(self) -> str:
        lines = (f"  ({key}): {_summary(x, by_class=True)}" for key, x in self.items())
        return "\n".join(lines)
