"""Graphs: lists of primitive calls that are optimised once and then run many times.

`ir/` defines a graph, `passes/` optimises it and `runtime/` runs it. Two front ends make graphs:
`lazy/` is `refflow.compile`, which always runs the user's Python, and `static/` is `nn.Graph`,
which runs it only to trace it.
"""

from refflow.graph.errors import CaptureError, EagerWarning
from refflow.graph.lazy.api import OptimizedModule, compile, disable, graph_break, is_compiling
from refflow.graph.runtime.cache import reset

__all__ = [
    "CaptureError",
    "EagerWarning",
    "OptimizedModule",
    "compile",
    "disable",
    "graph_break",
    "is_compiling",
    "reset",
]
