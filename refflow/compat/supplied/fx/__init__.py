"""`torch.fx`: graphs of Python calls, which libraries trace, edit and run as modules."""

from __future__ import annotations

from typing import Any

from refflow.compat.supplied.fx import execution, graph, tracing


def names() -> dict[str, Any]:
    found: dict[str, Any] = {
        "graph": [graph.Graph],
        "graph_module": [execution.GraphModule, execution._copy_attr],
        "interpreter": [execution.Interpreter],
        "node": [graph.Node, graph.map_aggregate, graph.map_arg],
        "passes.shape_prop": [execution.ShapeProp, execution.TensorMetadata],
        "proxy": [tracing.GraphAppendingTracer, tracing.Proxy, tracing.TraceError],
        "_symbolic_trace": [tracing.Tracer, tracing.is_fx_tracing],
    }
    found["_symbolic_trace"] += tracing.symbolic_trace, tracing.wrap
    return {f"fx.{module}.{x.__name__}": x for module, members in found.items() for x in members}
