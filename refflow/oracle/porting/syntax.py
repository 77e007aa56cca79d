"""Parses one line of a PaddleAPITest list. The line looks like Python, but is never evaluated.

paddle.Tensor.expand(Tensor([1, 9],"float16"), shape=list[4,9,], )
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from refflow.oracle.case import Named

_DEEPEST = 16  # The deepest nesting of brackets that is accepted.

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<number>[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?j?)
      | (?P<name>-?[A-Za-z_][\w.]*|\.\.\.)
      | (?P<string>"[^"]*"|'[^']*')
      | (?P<mark>\S)
    )""",
    re.VERBOSE,
)
_CLOSING = {"(": ")", "[": "]"}
_CONSTANTS: dict[str, Any] = {"None": None, "True": True, "False": False, "Ellipsis": ...} | {
    "...": ...,
    **{f"{home}inf": math.inf for home in ("", "math.")},
    **{f"-{home}inf": -math.inf for home in ("", "math.")},
    **{f"{sign}{home}nan": math.nan for sign in ("", "-") for home in ("", "math.")},
}
_DTYPE_WRAPPERS = ("Dtype", "VarType", "type")
_PYTHON_TYPES = {"int": "int64", "float": "float64"}


class BadLineError(Exception):
    """A line that is not a call, or is too large to run. The message says why."""


@dataclass(frozen=True)
class Shaped:
    """A tensor without values."""

    shape: tuple[int, ...]
    dtype: str


class Call(NamedTuple):
    api: str  # For example "paddle.Tensor.expand".
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Token(NamedTuple):
    kind: str
    text: str
    column: int


def parse(line: str) -> Call:
    """Returns the call on a line, or raises `BadLineError`."""
    return _Parser(line).call()


class _Parser:
    def __init__(self, line: str) -> None:
        found = [(each, str(each.lastgroup)) for each in _TOKEN.finditer(line.rstrip())]
        tokens = [_Token(kind, each[kind], each.start(kind) + 1) for each, kind in found]
        self._ahead = [_Token("end", "", len(line) + 1), *reversed(tokens)]

    def call(self) -> Call:
        api = self._take("the name of an API", "name").text
        self._take("'('", "(")
        args, kwargs = self._arguments(")", 1)
        self._take("the end of the line", "end")
        return Call(api, tuple(args), kwargs)

    def _take(self, expected: str, *kinds: str) -> _Token:
        token = self._ahead[-1]
        if (token.text if token.kind == "mark" else token.kind) not in kinds:
            found = repr(token.text[:20]) if token.text else "the end of the line"
            raise BadLineError(f"column {token.column}: expected {expected}, found {found}")
        return self._ahead.pop()

    def _skips(self, mark: str) -> bool:
        return self._ahead[-1].text == mark and bool(self._ahead.pop())

    def _arguments(self, closing: str, depth: int) -> tuple[list[Any], dict[str, Any]]:
        if depth > _DEEPEST:
            raise BadLineError(f"brackets are nested more than {_DEEPEST} deep")
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        while not self._skips(closing):
            first = self._ahead[-1]
            if first.kind == "name" and self._ahead[-2].text == "=":
                del self._ahead[-2:]
                if first.text in kwargs:
                    raise BadLineError(f"column {first.column}: {first.text} is given twice")
                kwargs[first.text] = self._value(depth)
            elif kwargs:
                self._take(f"a keyword or {closing!r}")
            else:
                args.append(self._value(depth))
            if self._ahead[-1].text != closing:
                self._take(f"',' or {closing!r}", ",")
        return args, kwargs

    def _value(self, depth: int) -> Any:
        token = self._take("a value", "number", "string", "name", *_CLOSING)
        if token.kind == "number":
            return _number(token)
        if token.kind == "string":
            return token.text[1:-1]
        if token.kind == "mark":
            maker, opening = "list" if token.text == "[" else "tuple", token.text
        elif self._ahead[-1].text in _CLOSING:
            maker, opening = token.text, self._ahead.pop().text
        else:
            return _CONSTANTS.get(token.text, Named(token.text.rpartition(".")[2]))
        args, kwargs = self._arguments(_CLOSING[opening], depth + 1)
        try:
            return _made(maker, args, kwargs)
        except (BadLineError, OverflowError) as error:
            raise BadLineError(f"column {token.column}: {error}") from None


def _number(token: _Token) -> complex:
    if token.text.endswith("j"):
        return complex(token.text)
    if not token.text.lstrip("-+").isdigit():
        return float(token.text)
    if len(token.text) > 21:  # A sign and the 20 digits of 2**64 take 21 characters.
        raise BadLineError(f"column {token.column}: the integer has more than 64 bits")
    return int(token.text)


def _made(maker: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    match maker, args:
        case _ if kwargs:
            raise BadLineError(f"{maker} does not take {', '.join(kwargs)}")
        case "list", _:
            return args
        case "tuple", _:
            return tuple(args)
        case "Tensor", [[*sizes], str(dtype)] if all(type(n) is int and n >= 0 for n in sizes):
            return Shaped(tuple(sizes), _PYTHON_TYPES.get(dtype, dtype))
        case "Tensor", _:
            raise BadLineError('a tensor is written Tensor([2, 3],"float32"), with sizes from 0 up')
        case "paddle.Size", [list(sizes)]:
            return sizes
        case _, [Named() as dtype] if maker in _DTYPE_WRAPPERS:
            return dtype
        case "slice", [_] | [_, _] | [_, _, _]:
            return slice(*args)
        case "complex", [int() | float(), int() | float()]:
            return complex(*args)
        case _, [int() | float() as number] if maker.startswith("numpy."):
            return float(number) if "float" in maker else number
    raise BadLineError(f"cannot read {maker[:40]}(...) as a value")
