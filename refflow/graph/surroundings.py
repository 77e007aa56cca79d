"""The Python state that captured code can reach, found by walking from the function outwards.

Each place is a holder and a key. One that holds a tensor is an input of the graph, and is looked up
again for each replay. Any other must still hold what it held, or the code is captured anew.
"""

from __future__ import annotations

import io
import pickle
import random
import threading
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from refflow.core.random import Generator
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Storage
from refflow.core.trees import walk_leaves
from refflow.graph.places import (
    BULK,
    Attributes,
    InContext,
    Inside,
    Own,
    Place,
    Switches,
    attributes_of,
    content_of,
)
from refflow.graph.reading import Reading
from refflow.graph.recorder import is_users
from refflow.graph.trees import ATOMS, insides
from refflow.nn.modules import global_hooks
from refflow.nn.modules.module import Module
from refflow.optim import optimizer as optimizers
from refflow.optim.lr_scheduler import LRScheduler
from refflow.optim.optimizer import Optimizer

_HOST_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_UNUSED_TABLES = "_state_dict", "_load_state_dict", "_non_persistent", "_forward_hooks_"
_CONTAINERS = tuple, list, dict
_SPECIAL = *ATOMS, *_HOST_GENERATORS, Optimizer, LRScheduler, Iterator, threading.local
# Their own methods read their attributes, and those methods are not the user's code.
_SELF_READING = Module, UserDict, UserList, ChainMap
_SELF_READING_PACKAGES = "refflow.distributions", "refflow.nn.utils"


class Surroundings:
    def __init__(self, roots: Iterable[Any], reading: Reading) -> None:
        self.fixed: list[Place] = []
        self.tensors: list[Place] = []
        self.followed: list[Place] = []  # any container of like content may be in these
        self.counters: list[Place] = []  # ints that the code only adds to
        self.logs: dict[int, tuple[Place, int]] = {}  # likewise lists, by id, with their lengths
        self.sizes: list[Place] = []  # with no key
        self.orders: list[Place] = []  # of the keys of dicts, with no key
        self.contents: list[Place] = []  # of arrays and sets, with no key
        self.groups: set[int] = set()  # the ids of the optimizers' groups
        self.live: set[Storage] = set()  # an optimizer reads these anew in each replay
        self.hazard = ""  # state that moves on with each call, and that nothing could follow
        self._generators: list[Any] = []
        self.seen: dict[int, str] = {}  # by id, the name under which each object was first met
        self._alive: list[Any] = []  # so that those ids stay theirs
        self._reading, self._entered = reading, dict[int, Place]()
        self._waiting = deque((root, "") for root in roots)
        for table in (global_hooks.on_calls, *optimizers.hooks_on_all_steps()):
            self._waiting.append((table, "hooks"))
        for (_, name), namespace in reading.globals.items():
            if name in namespace:
                self._place(namespace, name, name)
        while self._waiting:
            self._visit(*self._waiting.popleft())
        # A container that two ways lead to must stay the same one.
        self.fixed += [x for at, x in self._entered.items() if at in self.seen]

    @property
    def places(self) -> list[Place]:
        return [*self.fixed, *self.tensors, *self.followed]

    def randomness(self) -> object:
        """Changes whenever a generator of Python's or NumPy's draws."""
        return [*map(_state_of, [random, np.random, *self._generators])]

    def _place(self, holder: Any, key: Any, name: str) -> None:
        place = Place(holder, key, value := holder[key], name)
        if isinstance(value, Tensor):
            self.tensors.append(place)
            for each in self.named_attributes(value):
                self._place(Inside(place), each, each)
        elif type(value) is int and self._reading.only_adds_to(name):
            self.counters.append(place)
        elif type(value) is list and self._reading.only_adds_to(name):
            self.logs[id(value)] = place, len(value)
        elif self._may_be_replaced(place):
            self.followed.append(place)
            if not isinstance(value, tuple):
                self._entered[id(value)] = place
            held, is_object = insides(value), not isinstance(value, _CONTAINERS)
            self._items(Inside(place), _keys(held), None if is_object else f"{name}[]")
            self._waiting.append((type(value), ""))
        else:
            self.fixed.append(place)
            self._waiting.append((value, name))

    def named_attributes(self, tensor: Tensor) -> list[str]:
        """Those that a program has given to a tensor, and that its code names."""
        return [x for x in vars(tensor) if x in self._reading.names and not hasattr(Tensor, x)]

    def _may_be_replaced(self, place: Place) -> bool:
        """A tuple of tensors may, and whatever has been found replaced between two captures."""
        value, reading = place.value, self._reading
        if isinstance(value, tuple):
            return _holds_tensors(value) and not hasattr(value, "__dict__")
        if not is_record(value) or id(value) in self._entered:
            return False
        if reading.containers.setdefault(path := place.path, id(value)) != id(value):
            reading.moving.add(path)
        return path in reading.moving

    def _items(self, holder: Any, keys: Iterable[Any], name: str | None = None) -> None:
        """Without a name, the keys are those of attributes."""
        if not isinstance(holder, Attributes):
            self.sizes.append(Place(holder, None, len(holder), ""))
        if name and isinstance(keys, _Keys) and keys and all(isinstance(x, ATOMS) for x in keys):
            self.orders.append(Place(holder, None, list(keys), name))
        for key in list(keys):
            self._place(holder, key, name or key)

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, ATOMS):
            return
        if id(value) in self.seen:
            if isinstance(value, _CONTAINERS) and self.seen[id(value)] != name:
                self._reading.has_alias(self.seen[id(value)])
            return
        self.seen[id(value)] = name
        self._alive.append(value)
        if isinstance(value, (*_CONTAINERS, deque, MappingProxyType)):
            if not isinstance(value, tuple) or any(not isinstance(x, ATOMS) for x in value):
                self._items(value, _keys(value), f"{name}[]")
            if type(value).__module__ not in ("builtins", "collections"):
                self._object(value)
        elif isinstance(value, BULK):
            self.contents.append(Place(value, None, content_of(value), name))
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType | partial | property | staticmethod | classmethod):
            parts = "__self__", "__func__", "func", "args", "keywords", "fget"
            self._waiting.extend((getattr(value, part, None), "") for part in parts)
        elif isinstance(value, BuiltinMethodType):  # such as `table.get`
            self._waiting.append((value.__self__, ""))
        elif isinstance(value, ContextVar):
            self._place(InContext(value), "value", "")
        elif isinstance(value, weakref.ref):
            self._waiting.append((value(), ""))
        elif isinstance(value, Optimizer):
            self._optimizer(value)
        elif isinstance(value, _HOST_GENERATORS):
            self._generators.append(value)
        elif isinstance(value, Iterator) and self._may_advance(value, name):
            self.hazard = f"advances the iterator {name}"
        elif isinstance(value, type):
            self._classes(value.__mro__)
        elif isinstance(value, ModuleType):
            if is_users(vars(value).get("__file__") or "<frozen") or value.__name__ == "__main__":
                self._object(value)
        elif not isinstance(value, Generator):  # which a replay draws from as it finds it
            self._object(value)

    def _may_advance(self, iterator: Iterator[Any], name: str) -> bool:
        if "next" in self._reading.names:
            return True
        is_named = not name or self._reading.mentions(name.partition("[")[0])
        return is_named and not isinstance(iterator, io.IOBase)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        if code not in self._reading.codes and self._reading.codes:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_users(code.co_filename):
                self._place(Attributes(cell), "cell_contents", name)
                continue
            with suppress(ValueError):  # it is empty
                if callable(wrapped := cell.cell_contents):
                    self._waiting.append((wrapped, name))
        parts = function.__defaults__, function.__kwdefaults__, vars(function)
        self._waiting.extend((each, "") for each in parts)

    def _object(self, value: Any) -> None:
        mentions, kind = self._reading.mentions, type(value)
        if isinstance(value, _SELF_READING) or kind.__module__.startswith(_SELF_READING_PACKAGES):
            own = getattr(value, "__dict__", {})
            self._items(own, (x for x in own if not x.startswith(_UNUSED_TABLES)))
        elif hasattr(value, "__dict__"):
            weighty: tuple[type, ...] = Tensor, Module, Optimizer
            if self._reading.lists_attributes and not isinstance(value, ModuleType):
                weighty += ATOMS
            wanted = (x for x, y in vars(value).items() if mentions(x) or isinstance(y, weighty))
            self._items(attributes_of(value), wanted)
        for each in kind.__mro__:
            for name, member in vars(each).items():
                if isinstance(member, MemberDescriptorType) and mentions(name):
                    self._place(Attributes(value), name, name)
        self._waiting.append((kind, ""))

    def _classes(self, kinds: Iterable[type]) -> None:
        for kind in kinds:
            if not kind.__module__.startswith(("refflow", "builtins", "numpy")):
                for name, member in list(vars(kind).items()):
                    if self._reading.mentions(name) or self._reading.has_run(member):
                        self._place(Own(kind), name, name)

    def _optimizer(self, optimizer: Optimizer) -> None:
        reading = self._reading
        self._waiting.extend((table, "hooks") for table in optimizer._step_hooks())
        self._is(vars(optimizer), "param_groups", "state")
        for name in filter(reading.names.__contains__, list(vars(optimizer))):
            if name not in ("param_groups", "state"):
                self._place(vars(optimizer), name, name)
        self._is(optimizer.param_groups, *range(len(optimizer.param_groups)))
        for group in optimizer.param_groups:
            self.groups.add(id(group))
            self._is(group["params"], *range(len(group["params"])))
            for key, value in group.items():
                is_read = reading.mentions(key) and reading.mentions("param_groups")
                if is_read or not isinstance(value, float | tuple | Tensor):
                    self._place(group, key, key)
                elif isinstance(value, Tensor):
                    self.live.add(value._storage)
                elif key != "lr":
                    self._is(Switches(group), key)
        self._is(optimizer.state, *optimizer.state)
        for state in optimizer.state.values():
            tensors = {x: y for x, y in state.items() if isinstance(y, Tensor)}
            counters = [x for x in tensors if x in optimizer._host_state]
            self.live.update(tensors.pop(each)._storage for each in counters)
            self._items(state, tensors, "state")

    def _is(self, holder: Any, *keys: Any) -> None:
        """These places keep their values, which need no walk."""
        self.fixed += [Place(holder, key, holder[key], "the optimizer") for key in keys]
        if isinstance(holder, list) or hasattr(holder, "default_factory"):
            self.sizes.append(Place(holder, None, len(holder), "the optimizer"))


class _Plain:
    pass


class _Keys(list[Any]):
    """Those of a mapping, whose order matters."""


def _keys(container: Any) -> Iterable[Any]:
    is_mapping = isinstance(container, dict | MappingProxyType)
    return _Keys(container) if is_mapping else range(len(container))


def _holds_tensors(value: Any) -> bool:
    leaves = walk_leaves(value, lambda each: not isinstance(each, tuple))
    return any(isinstance(leaf, Tensor) for _, leaf in leaves)


def is_record(value: Any) -> bool:
    """Whether all its state is its items or its `__dict__`, and nothing hangs on who it is."""
    kind = type(value)
    if kind in (list, dict, OrderedDict, SimpleNamespace):
        return True
    is_plain = kind.__basicsize__ == _Plain.__basicsize__  # else it has slots, or state in C
    is_special = isinstance(value, _SPECIAL) or callable(value)
    is_machinery = kind.__module__.startswith("refflow.") and not kind.__module__.startswith(
        _SELF_READING_PACKAGES
    )
    return is_plain and hasattr(value, "__dict__") and not is_special and not is_machinery


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):  # it has none, so any call may have drawn
        return object()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    is_numpys = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False)) if is_numpys else generator.getstate()
