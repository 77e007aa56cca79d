"""`compile`: when to capture a function, when to replay it, and when to leave it alone."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from types import MethodType
from typing import Any

from refflow.core.tensor.storage import Storage
from refflow.core.tensor.tensor import TENSOR_TYPES, Tensor
from refflow.core.trees import tree_leaves
from refflow.graph import passes, replay
from refflow.graph.arguments import Arguments
from refflow.graph.capture import Capture
from refflow.graph.guards import is_watched, settings
from refflow.graph.nodes import Graph
from refflow.graph.reading import Reading
from refflow.graph.recorder import READS_VALUES
from refflow.graph.standing_in import NOT_DONE, Replay
from refflow.graph.trees import OpaqueError, Same, Tree, flatten
from refflow.nn.modules.module import Module

GRAPH_LIMIT = 8
CAPTURES_PER_GRAPH = 4  # on average. Two must agree, and the first calls often build state
PAID_OFF = 20  # after so many replays, a graph may give way to one for newer Python state
RECURRING = 8  # calls of one kind, which earn it some captures when all others are spent


class EagerWarning(UserWarning):
    """A compiled function cannot be replayed, and runs as it would without `compile`."""


class CaptureError(RuntimeError):
    """With `fullgraph=True`, what would otherwise be an `EagerWarning`."""


class Compiled:
    """Calls `function`, or a graph that does the same. `graphs` lists those, for printing."""

    def __init__(
        self,
        function: Callable[..., Any],
        fullgraph: bool = False,
        limit: int = GRAPH_LIMIT,
        name: str = "",
    ) -> None:
        if not isinstance(function, Module):
            functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._fullgraph, self._limit = function, fullgraph, limit
        self._name = name or getattr(function, "__qualname__", type(function).__name__)
        self._replays: dict[Any, list[Replay]] = {}  # by the arguments and the modes of a call
        self._attempts: dict[Any, list[object]] = {}  # likewise, the captures' fingerprints
        self._refused: set[Any] = set()
        self._captures = 0
        self._missed: Counter[int] = Counter()  # by the hash of a key, the calls since then
        self._arguments = Arguments()
        self._reading = Reading()
        self._strays: set[Storage] = set()  # of the last capture
        self._found: list[Tensor] = []  # strays that turned out to outlive a call
        self._has_warned = False
        self._capturing = threading.Lock()

    @property
    def graphs(self) -> list[Graph]:
        return [each.program.graph for replays in self._replays.values() for each in replays]

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> str | tuple[Any, ...]:
        with suppress(AttributeError, KeyError):  # a decorated function goes by its name
            if attrgetter(self._name)(sys.modules[self.__module__]) is self:
                return str(self._name)
        return Compiled, (self.__wrapped__, self._fullgraph, self._limit, self._name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_watched():
            return self.__wrapped__(*args, **kwargs)
        given: list[Tensor] = []
        if not kwargs and TENSOR_TYPES.issuperset(map(type, args)):  # the usual case, and quicker
            given += args
            tree: Tree = ()
        else:
            try:
                tree = flatten((args, kwargs), given, self._arguments.opens)
            except (OpaqueError, RecursionError):
                if not self._arguments.give_up():
                    self._complain("is given what contains itself, or cannot be pickled", depth=3)
                return self.__wrapped__(*args, **kwargs)
        key = settings(), tree, *[x._meta for x in given]
        for each in self._replays.get(key, ()):
            if (tensors := each.tensors_for(given)) is not None:
                returned = each(tensors, args, kwargs)
                return self.__wrapped__(*args, **kwargs) if returned is NOT_DONE else returned
        if key not in self._refused and self._capturing.acquire(False):
            try:
                if self._has_room(key):
                    return self._capture(key, tree, given, args, kwargs)
            finally:
                self._capturing.release()
        return self.__wrapped__(*args, **kwargs)

    def _has_room(self, key: Any) -> bool:
        def is_full() -> bool:
            return sum(map(len, self._replays.values())) >= self._limit

        is_spent = self._captures >= CAPTURES_PER_GRAPH * self._limit
        own = self._replays.get(key, [])
        if (is_full() or is_spent) and (old := [x for x in own if x.runs >= PAID_OFF]):
            self._replays[key] = [x for x in own if x is not old[0]]
            self._captures -= CAPTURES_PER_GRAPH
            return True
        if not is_full():
            if not is_spent:
                return True
            if len(self._missed) < 1 << 12 or hash(key) in self._missed:
                self._missed[hash(key)] += 1
            if 0 < self._missed[hash(key)] - RECURRING <= CAPTURES_PER_GRAPH:
                return True
        self._complain(
            "keeps meeting new shapes, arguments or Python state, and has reached its "
            f"recompile_limit of {self._limit} (a number that changes is best kept in a tensor)"
        )
        return False

    def _capture(self, key: Any, tree: Tree, given: list[Tensor], args: Any, kwargs: Any) -> Any:
        function = self.__wrapped__
        self._reading.add_function(function)
        objects = [x.value for x in tree_leaves(tree) if type(x) is Same]
        self._reading.names.update(x for x in tree_leaves(tree) if type(x) is str)  # for `getattr`
        roots = [function, self._found, *objects]
        capture = Capture(given, roots, self._reading, self._arguments.opens)
        returned = capture.run(function, args, kwargs)
        self._captures += 1
        self._adopt_strays(capture)
        if capture.refusal:
            is_initialising = capture.has_moved_on and key not in self._attempts
            self._attempts.setdefault(key, [])
            if not is_initialising:
                self._complain(*capture.refusal)
                self._refused.add(key)
            return returned
        self._arguments.note(objects)
        fingerprint, earlier = capture.fingerprint(), self._attempts.setdefault(key, [])
        if fingerprint not in earlier:
            earlier.append(fingerprint)
        elif capture.is_settled:
            self._replays.setdefault(key, []).append(Replay(capture, _build))
        return returned

    def _adopt_strays(self, capture: Capture) -> None:
        """A tensor that two calls have used is no constant, though the walk did not find it."""
        lasting = [x for storage, x in capture.strays.items() if storage in self._strays]
        for storage in self._strays & capture.looks.keys():
            capture.refusal = capture.refusal or (READS_VALUES, capture.looks[storage])
        self._found += lasting
        capture.is_settled &= not lasting
        self._strays = {*capture.strays, *capture.looks}

    def _complain(self, reason: str, line: str = "", depth: int = 4) -> None:
        name = self._name
        cause = f"it {reason}" + (f", at {line}" if line else "")
        if self._fullgraph:
            raise CaptureError(f"compile(fullgraph=True): {name} cannot be captured: {cause}")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"compile(): {name} runs eagerly, because {cause}", EagerWarning, depth)


def _build(graph: Graph) -> replay.Program:
    return replay.Program(passes.improve(graph))
