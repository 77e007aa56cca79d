"""Which Python code a call runs, and so which names it may read."""

from __future__ import annotations

import dis
import gc
import sys
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib.util import resolve_name
from itertools import pairwise
from queue import Queue
from types import CodeType, FrameType, FunctionType
from typing import Any

from refflow.core.state import thread
from refflow.core.trees import tree_leaves
from refflow.graph.recorder import is_users

_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF"}
_STORES = {"STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"}
_KEYS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW"}
_PLUMBING = {"COPY", "SWAP", "EXTENDED_ARG"}
_WAITS = threading.Thread.join.__code__, Future.result.__code__, Queue.get.__code__


class Reading:
    """It grows with each capture. A guard is complete only if its capture added nothing."""

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()  # all that ran, the user's or not
        self.names = {"__wrapped__"}  # each identifier and string in the user's code
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}  # each with its namespace
        self.size = 0  # it goes up with all that a later walk should know
        self.containers: dict[Hashable, int] = {}  # by path, the id of the one last found there
        self.moving: set[Hashable] = set()  # the paths at which that has changed
        self.is_in_callback = False  # such as a scheduler, which a replay calls between kernels
        self.callback_names: set[str] = set()
        self._uses: Counter[str] = Counter()  # of each name, other than to add to it
        self._added_to: set[str] = set()

    def add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if code in self.codes:
            return
        self.codes.add(code)
        is_generated = str(namespace.get("__name__")).startswith("namedtuple_")
        if is_generated or not is_users(code.co_filename):
            return
        self.size += 1
        strings = list(_strings(code.co_consts))
        self.names.update(code.co_names, code.co_freevars, [code.co_name], strings)
        self._uses.update(strings)  # as for `getattr`
        steps = [each for each in dis.get_instructions(code) if each.opname not in _PLUMBING]
        for at, step in enumerate(steps):
            if step.opname in _GLOBALS:
                self.globals[id(namespace), step.argval] = namespace
            elif step.opname == "IMPORT_NAME":
                relative = "." * steps[at - 2].argval + step.argval
                with suppress(ImportError):
                    name = resolve_name(relative, namespace.get("__package__"))
                    self.globals[id(sys.modules), name] = sys.modules
            if step.opname in _LOADS and (target := _added_to(steps, at)):
                self._added_to.add(target)
            elif step.opname in _STORES and _is_addition(steps[at - 1]):
                self._added_to.add(step.argval)
                self._uses[step.argval] -= 1  # the load that began this statement
            elif step.opname in _LOADS | _STORES:
                self._uses[step.argval] += 1

    def add_function(self, function: Any) -> None:
        """Before it has run. It may be a method, or no Python function at all."""
        inner = getattr(function, "__func__", function)
        if isinstance(inner, FunctionType):
            self.add(inner.__code__, inner.__globals__)

    def has_run(self, member: Any) -> bool:
        """Of a class's member, whose name need not be its function's."""
        inner = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        return isinstance(inner, FunctionType) and inner.__code__ in self.codes

    def only_adds_to(self, name: str) -> bool:
        """As to a counter or a log: with `+=`, `-=`, `append` or `extend`, and it never looks."""
        return name in self._added_to and not self._uses[name.partition("[")[0]]

    def has_alias(self, name: str) -> None:
        """Says that a container goes by another name too, under which the code may look at it."""
        root = name.partition("[")[0]
        if not self._uses[root] and any(x.startswith(f"{root}[") for x in self._added_to):
            self._uses[root] += 1
            self.size += 1

    @property
    def lists_attributes(self) -> bool:
        return not self.names.isdisjoint(("vars", "asdict", "astuple"))

    @property
    def waits_for_threads(self) -> bool:
        return not self.codes.isdisjoint(_WAITS)

    def mentions(self, name: object) -> bool:
        """A private attribute counts if its getter does, as `_scale` for `get_scale`."""
        return name in self.names or f"get{name}" in self.names

    @contextmanager
    def following(self) -> Iterator[None]:
        """Adds the code that runs under this thread's capture."""
        codes = self.codes

        def note(frame: FrameType, event: str, argument: Any) -> None:
            if event != "call":
                return
            if thread.capture and (code := frame.f_code) not in codes:
                self.add(code, frame.f_globals)
            elif self.is_in_callback and is_users((code := frame.f_code).co_filename):
                self.callback_names.update(code.co_names, code.co_freevars)

        # Debuggers and coverage tools trace, and profilers profile: take the hook that is free.
        is_free = sys.getprofile() is None
        install: Any = sys.setprofile if is_free else sys.settrace
        outer = None if is_free else sys.gettrace()
        collects = gc.isenabled()
        gc.disable()  # the finalisers and callbacks that it runs are no part of the call
        install(note)
        try:
            yield
        finally:
            install(outer)
            if collects:
                gc.enable()


def _is_addition(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_OP" and step.argrepr in ("+=", "-=")


def _is_subscript(step: dis.Instruction) -> bool:
    """Python 3.14 made it one of the binary operators."""
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def _added_to(steps: list[dis.Instruction], at: int) -> str | None:
    """If the load at `at` begins `x.append(`, `x[key].append(` or `x[key] +=`, which place."""
    name = steps[at].argval
    while steps[at + 1].opname in _KEYS:
        if not _is_subscript(steps[at + 2]):
            return None
        name, at = f"{name}[]", at + 2
    if steps[at + 1].opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return name if steps[at + 1].argval in ("append", "extend") else None
    # An augmented assignment reads and stores at one and the same place in the source.
    is_stored = _is_subscript(steps[at]) and any(
        step.opname == "STORE_SUBSCR"
        and step.positions == steps[at].positions
        and _is_addition(before)
        for before, step in pairwise(steps[at:])
    )
    return name if is_stored else None


def _strings(constants: tuple[Any, ...]) -> Iterator[str]:
    return (each for each in tree_leaves(constants) if type(each) is str)
