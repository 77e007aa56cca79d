"""Reads and writes the schemas of ops, such as "f(Tensor x, int n=1) -> Tensor"."""

from __future__ import annotations

import ast
import inspect
import json
import re
import typing
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any

import refflow
from refflow.compat.supplied.operators import Kernel

_SCHEMA = re.compile(r"\s*((?:\w+::)?[\w.]+)\((.*?)\)\s*->.*", re.DOTALL)
# A parameter ends at a comma that is not inside the brackets of a default or an alias annotation.
_PARAMETER = re.compile(r"""(?:[^,(\["']|\([^)]*\)|\[[^\]]*\]|"[^"]*"|'[^']*')+""")


def parse_schema(schema: str) -> tuple[str, inspect.Signature]:
    """Returns the name and the signature in a schema."""
    if not (parts := _SCHEMA.fullmatch(schema)):
        raise RuntimeError(f"{schema!r} is not a schema like 'name(Tensor x) -> Tensor'")
    parameters: list[inspect.Parameter] = []
    kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD
    for text in filter(None, map(str.strip, _PARAMETER.findall(parts[2]))):
        if text == "*":
            kind = inspect.Parameter.KEYWORD_ONLY
            continue
        declaration, _, default = text.partition("=")
        annotation, _, name = declaration.strip().rpartition(" ")
        value = _default_value(default.strip()) if default else inspect.Parameter.empty
        parameters.append(inspect.Parameter(name, kind, default=value, annotation=annotation))
    return parts[1], inspect.Signature(parameters, __validate_parameters__=False)


def _default_value(text: str) -> Any:
    """Reads a literal, or the name of a dtype or a memory format."""
    name = text.removeprefix("torch.")
    return vars(refflow)[name] if name in vars(refflow) else ast.literal_eval(text)


def _default_text(value: Any) -> str:
    if isinstance(value, str | refflow.device):
        return json.dumps(str(value))
    return value.name if isinstance(value, refflow.dtype) else str(value)


_SCALARS = {int: "SymInt", float: "float", bool: "bool", str: "str"}
_TYPES = {refflow.Tensor: "Tensor", refflow.dtype: "ScalarType", refflow.device: "Device"}


def _schema_type(annotation: Any) -> str:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (list, Sequence):
        return f"{_schema_type(inner[0])}[]"
    if origin in (typing.Union, UnionType):
        kinds = [each for each in inner if each is not NoneType]
        name = "Scalar" if kinds[1:] and {*kinds} <= {int, float, bool} else None
        if name or not kinds[1:]:
            return (name or _schema_type(kinds[0])) + "?" * (NoneType in inner)
    if found := (_SCALARS | _TYPES).get(annotation):
        return found
    raise ValueError(f"infer_schema(): a schema has no type for the annotation {annotation}")


def infer_schema(
    prototype_function: Kernel, /, *, mutates_args: Any, op_name: str | None = None
) -> str:
    """Writes the schema of a function from its annotations."""
    signature, parts = inspect.signature(prototype_function, eval_str=True), []
    for at, (name, each) in enumerate(signature.parameters.items()):
        kind = _schema_type(each.annotation)
        if mutates_args == "unknown" or name in mutates_args:
            kind = kind.replace("Tensor", f"Tensor(a{at}!)")
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if each.default is each.empty else f"={_default_text(each.default)}"
        parts.append(f"{kind} {name}{default}")
    result = signature.return_annotation
    if result is None or typing.get_origin(result) is tuple:
        returns = f"({', '.join(map(_schema_type, typing.get_args(result)))})"
    else:
        returns = _schema_type(result)
    return f"{op_name or ''}({', '.join(parts)}) -> {returns}"
