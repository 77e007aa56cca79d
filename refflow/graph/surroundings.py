"""The Python state that captured code can reach, found by walking from the function outwards.

Each place is a holder and a key. One that holds a tensor is an input of the graph, and is looked up
again for each replay. Any other must still hold what it held, or the code is captured anew.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from refflow.core.storage import Storage
from refflow.core.tensor import Tensor
from refflow.graph.reading import Reading
from refflow.graph.recorder import is_users
from refflow.graph.trees import ATOMS
from refflow.nn.modules import global_hooks
from refflow.nn.modules.module import Module
from refflow.optim import optimizer as optimizers
from refflow.optim.optimizer import Optimizer

_HOST_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_UNUSED_TABLES = "_state_dict", "_load_state_dict", "_non_persistent", "_forward_hooks_"


class Place(NamedTuple):
    holder: Any
    key: Any
    value: Any
    name: str  # of the variable or attribute through which it was reached


@dataclass(eq=False, slots=True)
class _Attributes:
    """Makes an object a holder."""

    owner: Any

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


@dataclass(eq=False, slots=True)
class Inside:
    """Whichever tuple is in a place, so that a new tuple of like tensors is as good as the old."""

    place: Place

    def __getitem__(self, at: int) -> Any:
        return self.place.holder[self.place.key][at]

    def __len__(self) -> int:
        return len(self.place.holder[self.place.key])


@dataclass(eq=False, slots=True)
class _Switches:
    """Of an optimizer's numbers, a graph depends only on which are 0."""

    group: dict[str, Any]

    def __getitem__(self, key: str) -> bool:
        return bool(self.group[key])


class Surroundings:
    def __init__(self, roots: Iterable[Any], reading: Reading) -> None:
        self.fixed: list[Place] = []
        self.tensors: list[Place] = []
        self.tuples: list[Place] = []  # those with tensors in them
        self.sizes: list[Place] = []  # with no key
        self.contents: list[Place] = []  # of arrays and sets, with no key
        self.live: set[Storage] = set()  # an optimizer reads these anew in each replay
        self.hazard = ""  # state that moves on with each call, and that nothing could follow
        self.seen: dict[int, Any] = {}
        self._reading = reading
        self._waiting = deque((root, "") for root in roots)
        for table in (global_hooks.on_calls, *optimizers.hooks_on_all_steps()):
            self._waiting.append((table, "hooks"))
        for namespace, name in reading.globals:
            if name in namespace:
                self._place(namespace, name, name)
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def _place(self, holder: Any, key: Any, name: str) -> None:
        try:
            place = Place(holder, key, value := holder[key], name)
        except (AttributeError, ValueError):  # a slot or a cell that is still empty
            return
        if isinstance(value, Tensor):
            self.tensors.append(place)
        elif type(value) is tuple and any(isinstance(each, Tensor) for each in value):
            self.tuples.append(place)
            self._items(Inside(place), range(len(value)), name)
        else:
            self.fixed.append(place)
            self._waiting.append((value, name))

    def _items(self, holder: Any, keys: Iterable[Any], name: str | None = None) -> None:
        self.sizes.append(Place(holder, None, len(holder), name or ""))
        for key in list(keys):
            self._place(holder, key, name or key)

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, ATOMS) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if id(value) in self._reading.logs:
            self._items(value, (), name)
        elif isinstance(value, list | deque):
            self._items(value, range(len(value)), name)
        elif isinstance(value, tuple):
            if any(not isinstance(each, ATOMS) for each in value):
                self._items(value, range(len(value)), name)
        elif isinstance(value, dict):
            self._items(value, value, name)
        elif isinstance(value, set | np.ndarray):
            self.contents.append(Place(value, None, content_of(value), name))
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType | partial | property | staticmethod | classmethod):
            parts = "__self__", "__func__", "func", "args", "keywords", "fget"
            self._waiting.extend((getattr(value, part, None), name) for part in parts)
        elif isinstance(value, Optimizer):
            self._optimizer(value)
        elif isinstance(value, _HOST_GENERATORS):
            self.hazard = f"draws from {name}, a generator that is not refflow's"
        elif isinstance(value, Iterator) and "next" in self._reading.names:
            self.hazard = f"advances the iterator {name}"
        elif isinstance(value, type):
            self._classes(value.__mro__)
        elif not isinstance(value, ModuleType) or is_users(
            vars(value).get("__file__") or "<frozen"
        ):
            self._object(value)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        if code in self._reading.codes or not self._reading.codes:
            cells: Iterable[CellType] = function.__closure__ or ()
            for name, cell in zip(code.co_freevars, cells, strict=True):
                if is_users(code.co_filename):
                    self._place(_Attributes(cell), "cell_contents", name)
                elif callable(wrapped := getattr(function, "__wrapped__", None)):
                    self._waiting.append((wrapped, name))
            self._waiting.extend((each, "") for each in (function.__defaults__, vars(function)))
            self._waiting.append((function.__kwdefaults__, ""))

    def _object(self, value: Any) -> None:
        attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
        mentions = self._reading.mentions
        if isinstance(value, Module):
            self._items(attributes, (x for x in attributes if not x.startswith(_UNUSED_TABLES)))
        elif hasattr(value, "__dict__"):
            weighty = Tensor, Module, Optimizer
            wanted = (x for x, y in attributes.items() if mentions(x) or isinstance(y, weighty))
            self._items(attributes, wanted)
        for kind in type(value).__mro__:
            for name, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType) and mentions(name):
                    self._place(_Attributes(value), name, name)
        self._waiting.append((type(value), ""))

    def _classes(self, kinds: Iterable[type]) -> None:
        for kind in kinds:
            if not kind.__module__.startswith(("refflow", "builtins", "numpy")):
                for name in filter(self._reading.mentions, list(vars(kind))):
                    self._place(vars(kind) if name.startswith("__") else _Own(kind), name, name)

    def _optimizer(self, optimizer: Optimizer) -> None:
        attributes, mentions = vars(optimizer), self._reading.mentions
        self._waiting.extend((table, "hooks") for table in optimizer._step_hooks())
        self._is(attributes, "param_groups", "state")
        self._is(optimizer.param_groups, *range(len(optimizer.param_groups)))
        for group in optimizer.param_groups:
            self._is(group["params"], *range(len(group["params"])))
            for key, value in group.items():
                if (
                    key == "params"
                    or mentions(key)
                    or not isinstance(value, float | tuple | Tensor)
                ):
                    self._place(group, key, key)
                elif isinstance(value, Tensor):
                    self.live.add(value._storage)
                elif key != "lr":
                    self._is(_Switches(group), key)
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


class _Own(_Attributes):
    """A class as the holder of what it defines itself."""

    def __getitem__(self, name: str) -> Any:
        return vars(self.owner)[name]


def content_of(value: set[Any] | np.ndarray[Any, Any]) -> object:
    return frozenset(value) if isinstance(value, set) else (value.shape, value.tobytes())


def host_randomness() -> object:
    """Changes whenever Python's or NumPy's own generator draws."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]
