"""An interpreter of pickles that calls nothing outside the allow-list.

Overriding `Unpickler.find_class` would not be enough. A pickle could still set attributes on the
objects that it is allowed to name, or make Python allocate any size that it states.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from refflow.core.tensor import Tensor
from refflow.serialization import names, vocabulary
from refflow.serialization.source import CheckpointError, corrupt

_U8, _U16, _I32, _U32, _U64, _F64 = map(struct.Struct, ("<B", "<H", "<i", "<I", "<Q", ">d"))

_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
_EMPTY = {
    pickle.EMPTY_TUPLE: tuple,
    pickle.EMPTY_LIST: list,
    pickle.EMPTY_DICT: dict,
    pickle.EMPTY_SET: set,
}
_NUMBERS = {pickle.BININT1: _U8, pickle.BININT2: _U16, pickle.BININT: _I32, pickle.BINFLOAT: _F64}
_PUTS = {pickle.BINPUT: _U8, pickle.LONG_BINPUT: _U32}
_GETS = {pickle.BINGET: _U8, pickle.LONG_BINGET: _U32}
_TUPLES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_SKIPPED = {pickle.PROTO: _U8, pickle.FRAME: _U64}


def _text(content: bytes) -> str:
    return content.decode("utf-8", "surrogatepass")


def _integer(content: bytes) -> int:
    return int.from_bytes(content, "little", signed=True)


# The opcodes whose value is preceded by its length.
_COUNTED: dict[bytes, tuple[struct.Struct, Callable[[bytes], Any]]] = {
    pickle.SHORT_BINUNICODE: (_U8, _text),
    pickle.BINUNICODE: (_U32, _text),
    pickle.BINUNICODE8: (_U64, _text),
    pickle.SHORT_BINBYTES: (_U8, bytes),
    pickle.BINBYTES: (_U32, bytes),
    pickle.BINBYTES8: (_U64, bytes),
    pickle.BYTEARRAY8: (_U64, bytearray),
    pickle.LONG1: (_U8, _integer),
    pickle.LONG4: (_U32, _integer),
}
_PYTHON2_STRINGS = {pickle.SHORT_BINSTRING: _U8, pickle.BINSTRING: _U32}
_OLD_INSTRUCTIONS = {pickle.INT, pickle.LONG, pickle.FLOAT, pickle.UNICODE, pickle.PUT}
_LONGEST_NAME = 1024


class RestrictedUnpickler:
    """Reads pickle protocols 2 to 5. No size stated in the file may exceed `limit`."""

    def __init__(
        self, file: Any, limit: int, persistent_load: Callable[[Any], Any], encoding: str = "utf-8"
    ) -> None:
        self._file: io.BufferedIOBase = file
        self._limit, self._persistent_load, self._encoding = limit, persistent_load, encoding
        self._named: set[int] = set()  # The ids of the globals that the file has referred to.
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        read, number, memo = self._file.read, self._number, self._memo
        while (code := read(1)) != pickle.STOP:
            stack = self._stack
            if code in _PUTS:
                memo[number(_PUTS[code])] = stack[-1]
            elif code in _GETS:
                stack.append(memo[number(_GETS[code])])
            elif code in _NUMBERS:
                stack.append(number(_NUMBERS[code]))
            elif code in _COUNTED:
                length, convert = _COUNTED[code]
                stack.append(convert(self._read(number(length))))
            elif code == pickle.MARK:
                self._outer_stacks.append(stack)
                self._stack = []
            elif code in _TUPLES:
                stack.append(tuple([stack.pop() for _ in range(_TUPLES[code])][::-1]))
            elif code in _EMPTY:
                stack.append(_EMPTY[code]())
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            else:
                self._run(code, stack)
        return self._stack.pop()

    def _run(self, code: bytes, stack: list[Any]) -> None:
        match code:
            case pickle.TUPLE:
                self._unmark().append(tuple(stack))
            case pickle.REDUCE:
                arguments = self._arguments(stack.pop())
                stack.append(self._callable(stack.pop())(*arguments))
            case pickle.BINPERSID:
                stack.append(self._persistent_load(stack.pop()))
            case pickle.MEMOIZE:
                self._memo[len(self._memo)] = stack[-1]
            case pickle.GLOBAL:
                stack.append(self._find(self._line(), self._line()))
            case pickle.STACK_GLOBAL:
                name = stack.pop()
                stack.append(self._find(stack.pop(), name))
            case pickle.APPEND:
                item = stack.pop()
                self._container(stack[-1], list).append(item)
            case pickle.APPENDS:
                self._container(self._unmark()[-1], list).extend(stack)
            case pickle.SETITEM:
                value, key = stack.pop(), stack.pop()
                self._container(stack[-1], dict)[key] = value
            case pickle.SETITEMS:
                target = self._container(self._unmark()[-1], dict)
                for key, value in zip(stack[::2], stack[1::2], strict=True):
                    target[key] = value
            case pickle.ADDITEMS:
                self._container(self._unmark()[-1], set).update(stack)
            case pickle.FROZENSET:
                self._unmark().append(frozenset(stack))
            case pickle.NEWOBJ | pickle.NEWOBJ_EX:
                keywords = stack.pop() if code == pickle.NEWOBJ_EX else {}
                arguments, kind = self._arguments(stack.pop()), stack.pop()
                if not self._is_added(kind):
                    raise corrupt(f"it makes a bare instance of {kind!r:.80}")
                stack.append(kind.__new__(kind, *arguments, **keywords))
            case pickle.BUILD:
                state = stack.pop()
                self._build(stack[-1], state)
            case pickle.POP if stack:
                stack.pop()
            case pickle.POP | pickle.POP_MARK:
                self._unmark()
            case _ if code in _SKIPPED:
                self._number(_SKIPPED[code])
            case _ if code in _PYTHON2_STRINGS:
                raw = self._read(self._number(_PYTHON2_STRINGS[code]))
                stack.append(raw if self._encoding == "bytes" else raw.decode(self._encoding))
            case b"":
                raise _ends_early()
            case _ if code in _OLD_INSTRUCTIONS:
                raise _not_allowed("its pickle is corrupt, or in protocol 0 or 1", None)
            case _:
                raise corrupt(f"{code!r} is not an instruction of pickle's protocols 2 to 5")

    def _read(self, count: int) -> bytes:
        if count > self._limit or len(content := self._file.read(count)) < count:
            raise _ends_early()
        return content

    def _number(self, format: struct.Struct) -> Any:
        try:
            return format.unpack(self._file.read(format.size))[0]
        except struct.error:
            raise _ends_early() from None

    def _line(self) -> str:
        if not (line := self._file.readline(_LONGEST_NAME)).endswith(b"\n"):
            raise _ends_early()
        return line[:-1].decode()

    def _unmark(self) -> list[Any]:
        self._stack = self._outer_stacks.pop()
        return self._stack

    def _find(self, module: str, name: str) -> Any:
        if module == "__builtin__":  # Protocol 2 uses the names of Python 2.
            module, name = "builtins", {"long": "int", "unicode": "str"}.get(name, name)
        path = ".".join(("copyreg" if module == "copy_reg" else module, name))
        found = vocabulary.added.get(path, vocabulary.ALLOWED.get(path))
        if found is None and module.partition(".")[0] == "torch":
            found = _added_counterpart(module, name)
        if found is None:
            raise _not_allowed(f"it uses {path}, which is not on the allow-list", path)
        self._named.add(id(found))
        return found

    def _callable(self, function: Any) -> Any:
        is_tensor_class = isinstance(function, type) and issubclass(function, Tensor)
        if id(function) not in self._named or (is_tensor_class and not self._is_added(function)):
            raise corrupt(f"it calls a {type(function).__name__} that is not allowed to be called")
        return function

    def _arguments(self, arguments: Any) -> tuple[Any, ...]:
        if not isinstance(arguments, tuple):
            raise corrupt(f"a call's arguments are a {type(arguments).__name__}")
        return arguments

    def _is_added(self, kind: Any) -> bool:
        return any(kind is each for each in vocabulary.added.values())

    def _container(self, target: Any, kind: type) -> Any:
        if not isinstance(target, kind) and not self._is_added(type(target)):
            raise corrupt(f"it fills a {type(target).__name__} as if it were a {kind.__name__}")
        return target

    def _build(self, target: Any, state: Any) -> None:
        kind = type(target)
        if kind in (OrderedDict, Counter):
            vocabulary.set_attributes(target, state, reserved=kind)
        elif id(target) in self._named:
            raise corrupt(f"it sets the state of {target!r:.80} itself")
        elif not self._is_added(kind):
            path = f"{kind.__module__}.{kind.__qualname__}"
            raise _not_allowed(f"it sets the state of a {path}, which is not allowed", path)
        elif hasattr(kind, "__setstate__"):
            target.__setstate__(state)
        else:
            vocabulary.set_attributes(target, state)


def _not_allowed(problem: str, addable: str | None) -> CheckpointError:
    adding = f"allow {addable} with refflow.serialization.add_safe_globals, or " if addable else ""
    return CheckpointError(
        f"{problem}. If you trust the file, {adding}pass weights_only=False, which runs whatever "
        "code the file holds"
    )


def _added_counterpart(module: str, name: str) -> Any:
    """Returns refflow's object for a name in PyTorch, if the program has allowed that object."""
    path = f"{module}.{name}"
    if (found := names.counterpart(module, name)) is None:
        raise vocabulary.lacking(path)
    # A partial wraps the class of a named result.
    own = found.args[0] if isinstance(found, partial) else found
    if any(own is each for each in vocabulary.added.values()):
        return found
    is_addable = names.is_ours(own) and "<" not in getattr(own, "__qualname__", "<")
    addable = f"{own.__module__}.{own.__qualname__}" if is_addable else None
    raise _not_allowed(f"it uses {path}, which is not on the allow-list", addable)


def _ends_early() -> CheckpointError:
    return CheckpointError("it is truncated, or a size in it is wrong: its pickle ends early")
