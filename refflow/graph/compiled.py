"""`compile`: when to capture a function, when to replay it, and when to leave it alone."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from refflow.core import graph as autograd, modes, plan
from refflow.core.modes import thread
from refflow.core.storage import Storage
from refflow.core.tensor import Tensor
from refflow.graph import passes, replay
from refflow.graph.capture import Capture
from refflow.graph.nodes import Graph
from refflow.graph.reading import Reading
from refflow.graph.recorder import READS_VALUES
from refflow.graph.standing_in import Replay
from refflow.graph.trees import Same, Tree, flatten
from refflow.nn.modules.module import Module

GRAPH_LIMIT = 8
CAPTURES_PER_GRAPH = 4  # on average. Two must agree, and the first calls often build state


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

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.__wrapped__, self._fullgraph, self._limit)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        setting = modes.process
        if modes.unusual or autograd.packing or autograd.tracing_origins:
            if thread.watchers or thread.trace or thread.packers or autograd.tracing_origins:
                return self.__wrapped__(*args, **kwargs)  # somebody wants to see each op
            setting = plan.context()
        elif setting.backend is None:
            setting = plan.context()
        given: list[Tensor] = []
        tree = flatten((args, kwargs) if kwargs else (args,), given)
        key = setting, thread.grad_enabled, thread.inference, tree, *[x._layout for x in given]
        for each in self._replays.get(key, ()):
            if (tensors := each.tensors_for(given)) is not None:
                return each(tensors)
        if key in self._refused or not self._has_room() or not self._capturing.acquire(False):
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._capture(key, tree, given, args, kwargs)
        finally:
            self._capturing.release()

    def _has_room(self) -> bool:
        graphs = sum(map(len, self._replays.values()))
        if graphs < self._limit and self._captures < CAPTURES_PER_GRAPH * self._limit:
            return True
        self._complain(
            "keeps meeting new shapes, arguments or Python state, and has reached its "
            f"recompile_limit of {self._limit}"
        )
        return False

    def _capture(self, key: Any, tree: Tree, given: list[Tensor], args: Any, kwargs: Any) -> Any:
        function = self.__wrapped__
        inner = getattr(function, "__func__", function)
        if hasattr(inner, "__code__") and hasattr(inner, "__globals__"):
            self._reading.add(inner.__code__, inner.__globals__)
        capture = Capture(given, [function, self._found, *_objects_in(tree)], self._reading)
        returned = capture.run(function, args, kwargs)
        self._captures += 1
        self._adopt_strays(capture)
        if capture.refusal:
            self._complain(*capture.refusal)
            self._refused.add(key)
            return returned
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

    def _complain(self, reason: str, line: str = "") -> None:
        name = self._name
        cause = f"it {reason}" + (f", at {line}" if line else "")
        if self._fullgraph:
            raise CaptureError(f"compile(fullgraph=True): {name} cannot be captured: {cause}")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"compile(): {name} runs eagerly, because {cause}", EagerWarning, 4)


def _build(graph: Graph) -> replay.Program:
    return replay.Program(passes.improve(graph))


def _objects_in(tree: Tree) -> Iterator[Any]:
    for part in tree:
        if type(part) is Same:
            yield part.value
        elif type(part) is tuple:
            yield from _objects_in(part)
