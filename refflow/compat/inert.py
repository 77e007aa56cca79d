"""Hints to compilers and accelerators that refflow does not have. No eager result needs them."""

from __future__ import annotations

import enum
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refflow.graph import disable, graph_break, is_compiling, reset
from refflow.onnx import is_in_onnx_export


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


class _Broadcasting:
    """`BroadcastingList2[int]` tells TorchScript of an int or a pair."""

    def __class_getitem__(cls, item: Any) -> Any:
        return item | list[item]


SDPBackend = enum.Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION")
DispatchKey = enum.Flag("DispatchKey", "CPU CUDA Meta AutocastCPU AutocastCUDA AutocastXPU")

_PATHS: dict[Any, str] = {
    unchanged: """
        jit.script jit.ignore jit.unused jit.export jit.interface jit.script_if_tracing
        jit._script_if_tracing jit._overload_method fx.wrap
        compiler.allow_in_graph compiler.assume_constant_result
        _dynamo.allow_in_graph _dynamo.assume_constant_result library.register_fake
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
        cuda.is_current_stream_capturing xpu.is_available
        xpu.is_current_stream_capturing mps.is_available backends.mkldnn.is_available
        backends.mkl.is_available utils._python_dispatch.is_traceable_wrapper_subclass
    """,
    is_in_onnx_export: "jit.is_tracing compiler.is_exporting",
    plain_block: """
        nn.attention.sdpa_kernel backends.cuda.sdp_kernel jit.optimized_execution
        _dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex
    """,
    _Broadcasting: "jit.annotations.BroadcastingList2 jit.annotations.BroadcastingList3",
    SDPBackend: "nn.attention.SDPBackend",
    DispatchKey: "_C.DispatchKey _C.DispatchKeySet",
}


def names() -> dict[str, Any]:
    found = {path: value for value, paths in _PATHS.items() for path in paths.split()}
    annotations = "Dict", "List", "Optional", "Tuple"
    found |= {f"jit.annotations.{name}": getattr(typing, name) for name in annotations}
    found |= {f"{kind}.device_count": lambda: 0 for kind in ("mps", "xpu")}
    return found | {"jit.Final": typing.Final, "jit.annotate": lambda kind, value: value}
