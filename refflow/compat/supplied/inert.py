"""Hints to compilers and accelerators that refflow does not have. No eager result needs them."""

from __future__ import annotations

import enum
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


SDPBackend = enum.Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION")

_PATHS: dict[Any, str] = {
    unchanged: """
        compiler.allow_in_graph compiler.assume_constant_result
        _dynamo.allow_in_graph _dynamo.assume_constant_result
        onnx.symbolic_helper.parse_args
    """,
    ignored: """
        compiler.cudagraph_mark_step_begin
        _dynamo.mark_dynamic _dynamo.mark_static _dynamo.mark_static_address
        _C._get_tracing_state _C._log_api_usage_once onnx.register_custom_op_symbolic
        _C._jit_set_profiling_executor _C._jit_set_profiling_mode _C._jit_set_texpr_fuser_enabled
        _inductor.cudagraph_mark_step_begin cuda.nvtx.mark cuda.nvtx.range_pop cuda.nvtx.range_push
    """,
    is_compiling: "compiler.is_compiling _dynamo.is_compiling",
    disable: "compiler.disable _dynamo.disable",
    reset: "compiler.reset _dynamo.reset",
    graph_break: "_dynamo.graph_break",
    never: """
        compiler.is_dynamo_compiling _dynamo.utils.is_compile_supported
        autograd._profiler_enabled utils._triton.has_triton
        utils._python_dispatch.is_traceable_wrapper_subclass
    """,
    is_in_onnx_export: "compiler.is_exporting",
    plain_block: """
        nn.attention.sdpa_kernel backends.cuda.sdp_kernel autograd.profiler.emit_nvtx
        backends.__allow_nonbracketed_mutation cuda.nvtx.range
        _dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex
    """,
    SDPBackend: "nn.attention.SDPBackend",
}


def names() -> dict[str, Any]:
    return {path: value for value, paths in _PATHS.items() for path in paths.split()}
