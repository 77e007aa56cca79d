"""Which Python code a call runs, and so which names it may read."""

from __future__ import annotations

import dis
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from refflow.core.modes import thread
from refflow.graph.recorder import is_users

_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF"


class Reading:
    """It grows with each capture. A guard is complete only if its capture added nothing."""

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()  # all that ran, the user's or not
        self.names = {"__wrapped__"}  # each identifier and string in the user's code
        self.loads: Counter[str] = Counter()  # how many places there read a name
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.logs: dict[int, list[Any]] = {}  # by id, the lists that it only appends to
        self.size = 0  # of the user's part of `codes`

    def add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if code in self.codes:
            return
        self.codes.add(code)
        if not is_users(code.co_filename):
            return
        self.size += 1
        self.names.update(code.co_names, [code.co_name], _strings(code.co_consts))
        loads = [each for each in dis.get_instructions(code) if each.opname in _LOADS]
        self.loads.update(each.argval for each in loads)
        wanted = (each.argval for each in loads if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        self.globals += [(namespace, name) for name in dict.fromkeys(wanted)]

    def mentions(self, name: object) -> bool:
        """A private attribute counts if its getter does, as `_scale` for `get_scale`."""
        return name in self.names or f"get{name}" in self.names

    @contextmanager
    def following(self) -> Iterator[None]:
        """Adds the code that runs under this thread's capture."""
        codes = self.codes

        def note(frame: FrameType, event: str, argument: Any) -> None:
            if event == "call" and frame.f_code not in codes and thread.capture:
                self.add(frame.f_code, frame.f_globals)

        # Debuggers and coverage tools trace, and profilers profile: take the hook that is free.
        is_free = sys.getprofile() is None
        install: Any = sys.setprofile if is_free else sys.settrace
        outer = None if is_free else sys.gettrace()
        install(note)
        try:
            yield
        finally:
            install(outer)


def _strings(constants: tuple[Any, ...]) -> Iterator[str]:
    for each in constants:
        yield from _strings(each) if type(each) is tuple else [each] if type(each) is str else []
