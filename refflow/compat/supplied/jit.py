"""`torch.jit`. What is scripted or traced goes on running as Python, and cannot be saved."""

from __future__ import annotations

import copy
import types
import typing
from typing import Any

from refflow import nn
from refflow.compat import absent
from refflow.compat.supplied.inert import ignored, never, plain_block, unchanged
from refflow.graph.export_flag import is_in_onnx_export


class _IsScripted(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        is_marked = isinstance(instance, nn.Module) and "_is_scripted" in vars(instance)
        return super().__instancecheck__(instance) or (is_marked and cls is ScriptModule)


class ScriptModule(nn.Module, metaclass=_IsScripted):
    """A base class for modules, of which the results of `script` and `trace` are instances too."""


def _save(*args: Any, **kwargs: Any) -> None:
    absent.refuse("TorchScript's file format; save the module's state_dict, or export it to ONNX")


def script(obj: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns a module that shares everything with the given one, or any other object as it is."""
    if not isinstance(obj, nn.Module) or isinstance(obj, ScriptModule):
        return obj
    scripted = copy.copy(obj)
    vars(scripted).update(_is_scripted=True, save=_save)
    return scripted


def trace(func: Any, *args: Any, **kwargs: Any) -> Any:
    return script(func)


def _jit_isinstance(obj: Any, target_type: Any) -> bool:
    """Is `isinstance` for annotations such as `List[int]`, whose elements it also tests."""
    kind, inner = typing.get_origin(target_type), typing.get_args(target_type)
    if isinstance(target_type, tuple) or kind in (typing.Union, types.UnionType):
        return any(_jit_isinstance(obj, each) for each in inner or target_type)
    if not isinstance(obj, kind or target_type):
        return False
    if kind is dict and inner:
        return all(_jit_isinstance(item, tuple[inner]) for item in obj.items())  # type: ignore[valid-type]
    if kind is tuple and inner:
        return len(obj) == len(inner) and all(map(_jit_isinstance, obj, inner))
    return not inner or all(_jit_isinstance(item, inner[0]) for item in obj)


class _Broadcasting:
    """`BroadcastingList2[int]` tells TorchScript of an int or a pair."""

    def __class_getitem__(cls, item: Any) -> Any:
        return item | list[item]


def names() -> dict[str, Any]:
    decorators = """
        export ignore interface script_if_tracing script_method unused _overload _overload_method
        _script_if_tracing
    """
    found = dict.fromkeys(decorators.split(), unchanged) | {
        "Attribute": lambda value, type: value,
        "Final": typing.Final,
        "ScriptModule": ScriptModule,
        "annotate": lambda kind, value: value,
        "annotations.BroadcastingList2": _Broadcasting,
        "annotations.BroadcastingList3": _Broadcasting,
        "is_scripting": never,
        "is_tracing": is_in_onnx_export,
        "isinstance": _jit_isinstance,
        "optimized_execution": plain_block,
        "script": script,
        "set_fusion_strategy": ignored,
        "trace": trace,
    }
    annotations = "Dict", "List", "Optional", "Tuple"
    found |= {f"annotations.{name}": getattr(typing, name) for name in annotations}
    return {f"jit.{name}": value for name, value in found.items()}
