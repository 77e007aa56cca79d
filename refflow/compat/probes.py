"""Tells a library's use of a name from its test of whether the name exists.

A use must find a placeholder, so that `from torch.fx import Node` and `x: torch.fx.Node` work. A
test, or probe, must find nothing, or the library would take a path that refflow cannot follow.
Python calls the same `__getattr__` for both, so they are told apart by the caller's bytecode.
"""

from __future__ import annotations

import dis
import sys
import traceback
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

from refflow.compat.catalog import is_pytorchs

_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_IMPORTS = "IMPORT_NAME", "IMPORT_FROM", "IMPORT_STAR", "CALL_INTRINSIC_1"
_MACHINERY = "refflow.compat.", "importlib", "_frozen_importlib"
_EVERYTHING = {"Exception", "BaseException"}
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", *_EVERYTHING}


def caller() -> FrameType:
    """Returns the innermost frame outside this package and the import system."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_MACHINERY):
        frame = frame.f_back
    return frame


def is_attribute_probe(frame: FrameType) -> bool:
    """Whether the frame is in `hasattr`, or has a default or a fallback for a missing name."""
    operation = _operation(frame)
    if operation in _IMPORTS:
        return is_import_probe(frame)
    is_use = operation in _ATTRIBUTES or _is_getattr_without_default(frame)
    return not is_use or _has_fallback(frame, {"AttributeError"})


def _is_getattr_without_default(frame: FrameType) -> bool:
    *before, call = (each for each in _instructions(frame.f_code) if each.offset <= frame.f_lasti)
    if call.opname not in ("PRECALL", "CALL") or call.arg != 2:
        return False
    return any(each.argval == "getattr" and _start(each) == _start(call) for each in before)


def _start(instruction: dis.Instruction) -> Any:
    """Returns where an instruction's expression starts. A call starts where its callee does."""
    span = instruction.positions
    return span and (span.lineno, span.col_offset)


def is_import_probe(frame: FrameType) -> bool:
    """Whether the frame is importing something that it is prepared to do without."""
    return _has_fallback(frame, _IMPORT_ERRORS)


def imports_members(frame: FrameType, module: str) -> bool:
    """Whether the frame is in `from module import ...`, or in such an import of a submodule."""
    here, after = [each for each in _instructions(frame.f_code) if each.offset >= frame.f_lasti][:2]
    is_from = here.opname == "IMPORT_NAME" and after.opname in _IMPORTS
    return is_from and f"{here.argval}.".startswith(f"{module}.")


def may_postpone(*errors: str) -> bool:
    """Whether an installed library is being imported, and would not catch any of these errors.

    Libraries register rules and build tables for features that a program may never use. A failure
    among those is postponed until the result is used. The program's own code always fails at once.
    """
    frame: FrameType | None = caller()
    while frame and not _has_fallback(frame, {*errors, *_EVERYTHING}):
        if frame.f_code.co_name == "<module>":
            is_installed = "-packages" in frame.f_code.co_filename
            return is_installed and frame.f_globals.get("__name__") != "__main__"
        frame = frame.f_back
    return False


def is_optional_import() -> bool:
    """Whether the running module is being imported by code that is prepared to do without it."""
    return any(
        _operation(frame) in _IMPORTS and is_import_probe(frame)
        for frame, _ in traceback.walk_stack(caller())
    )


def _operation(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _has_fallback(frame: FrameType, errors: Collection[str]) -> bool:
    """Whether the frame is in a `try` that carries on without the feature after such an error."""
    code = frame.f_code
    for entry in _exception_table(code) if code.co_exceptiontable else ():
        if entry.start <= frame.f_lasti < entry.end:
            body = [x for x in _instructions(code) if entry.start <= x.offset < frame.f_lasti]
            rest = [x for x in _instructions(code) if x.offset >= entry.target]
            clauses = (clause for caught, clause in _except_clauses(rest) if caught & {*errors})
            clause = next(clauses, None)
            return clause is not None and not _gives_up(clause) and not _tests_for_torch(body)
    return False


def _except_clauses(code: list[dis.Instruction]) -> Iterator[tuple[set[str], list[Any]]]:
    """Yields the caught names and the body of each clause, from the start of a handler."""
    code = code[1:] if code[0].opname == "PUSH_EXC_INFO" else []
    while code:
        test = list(takewhile(lambda x: x.opname.startswith(("LOAD_", "BUILD_TUPLE")), code))
        body = list(takewhile(lambda x: x.opname not in ("POP_EXCEPT", "RERAISE"), code))
        if code[0].opname == "POP_TOP":  # This is a bare `except`.
            yield _EVERYTHING, body
        if code[len(test)].opname != "CHECK_EXC_MATCH":  # This is a `with` or a `finally`.
            return
        yield {each.argval for each in test}, body
        jump = next(each for each in code if each.opname.startswith("POP_JUMP"))
        code = [each for each in code if each.offset >= jump.argval]


def _gives_up(clause: list[dis.Instruction]) -> bool:
    """Whether a clause raises, or looks where another release of PyTorch had the name."""
    return any(
        each.opname == "RAISE_VARARGS"
        or (each.opname == "IMPORT_NAME" and is_pytorchs(each.argval))
        for each in clause
    )


def _tests_for_torch(body: list[dis.Instruction]) -> bool:
    """Whether a `try` block has imported `torch` itself, so that an error would disable it all."""
    return any(each.opname == "IMPORT_NAME" and each.argval == "torch" for each in body)


@lru_cache(maxsize=16)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(maxsize=16)
def _exception_table(code: CodeType) -> Any:
    return vars(dis.Bytecode(code))["exception_entries"]
