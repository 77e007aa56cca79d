"""Describes a function's parameters as plain data that the worker process can send back."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from refflow.core.trees import tree_map
from refflow.oracle.case import Named

REQUIRED = inspect.Parameter.empty


class Parameter(NamedTuple):
    name: str
    default: Any = REQUIRED  # A literal, or a `Named` for any other object.
    stars: str = ""  # It is "*" or "**" for a variadic parameter.
    is_keyword_only: bool = False

    def __str__(self) -> str:
        default = "" if self.default is REQUIRED else f"={shown(self.default)}"
        return f"{self.stars}{self.name}{default}"


class Signature(NamedTuple):
    # It is None for a compiled function without a signature.
    parameters: tuple[Parameter, ...] | None
    text: str | None = None  # The API's value if it is a string, such as a version.


def signature_of(api: Any) -> Signature:
    if isinstance(api, str):
        return Signature((), str(api))
    try:
        found = inspect.signature(api).parameters.values()
    except (TypeError, ValueError):
        return Signature(None)
    return Signature(tuple(map(_parameter, found)))


def _parameter(live: inspect.Parameter) -> Parameter:
    stars = "*" if live.kind is live.VAR_POSITIONAL else "**" * (live.kind is live.VAR_KEYWORD)
    return Parameter(
        live.name, tree_map(_plain, live.default), stars, live.kind is live.KEYWORD_ONLY
    )


def shown(value: Any) -> str:
    return value.name if isinstance(value, Named) else repr(value)


def _plain(value: Any) -> Any:
    if value is REQUIRED or type(value) in (type(None), bool, int, float, complex, str):
        return value
    text = str(value)
    if " at 0x" in text or " id=" in text:  # An address would differ from run to run.
        return Named(str(getattr(value, "__name__", type(value).__name__)))
    return Named(text.rpartition(".")[2] if text.replace(".", "_").isidentifier() else text)
