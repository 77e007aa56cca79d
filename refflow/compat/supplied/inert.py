"""Hints to compilers and accelerators that refflow does not have. No eager result needs them."""

from __future__ import annotations

import enum
import types
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refflow.graph import disable, graph_break, is_compiling, reset
from refflow.graph.export_flag import is_in_onnx_export


def unchanged(decorated: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A decorator, with or without options, that leaves what it decorates as it is."""
    return decorated if callable(decorated) else unchanged


def ignored(*args: Any, **kwargs: Any) -> None:
    """Does nothing."""


def never(*args: Any, **kwargs: Any) -> bool:
    return False


@contextmanager
def plain_block(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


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


SDPBackend = enum.Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION")

_PATHS: dict[Any, str] = {
    unchanged: """
        jit.script jit.ignore jit.unused jit.export jit.interface jit.script_if_tracing
        jit._script_if_tracing jit._overload_method fx.wrap
        compiler.allow_in_graph compiler.assume_constant_result
        _dynamo.allow_in_graph _dynamo.assume_constant_result
        onnx.symbolic_helper.parse_args
    """,
    ignored: """
        compiler.cudagraph_mark_step_begin
        _dynamo.mark_dynamic _dynamo.mark_static _dynamo.mark_static_address
        _C._get_tracing_state _C._log_api_usage_once onnx.register_custom_op_symbolic
    """,
    is_compiling: "compiler.is_compiling _dynamo.is_compiling",
    disable: "compiler.disable _dynamo.disable",
    reset: "compiler.reset _dynamo.reset",
    graph_break: "_dynamo.graph_break",
    never: """
        jit.is_scripting compiler.is_dynamo_compiling _dynamo.utils.is_compile_supported
        utils._python_dispatch.is_traceable_wrapper_subclass
    """,
    is_in_onnx_export: "jit.is_tracing compiler.is_exporting",
    plain_block: """
        nn.attention.sdpa_kernel backends.cuda.sdp_kernel jit.optimized_execution
        _dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex
    """,
    _Broadcasting: "jit.annotations.BroadcastingList2 jit.annotations.BroadcastingList3",
    _jit_isinstance: "jit.isinstance",
    SDPBackend: "nn.attention.SDPBackend",
}


def names() -> dict[str, Any]:
    found = {path: value for value, paths in _PATHS.items() for path in paths.split()}
    annotations = "Dict", "List", "Optional", "Tuple"
    found |= {f"jit.annotations.{name}": getattr(typing, name) for name in annotations}
    return found | {"jit.Final": typing.Final, "jit.annotate": lambda kind, value: value}
