"""Dead code elimination removes the nodes whose results nobody reads."""

from __future__ import annotations

from refflow.graph.ir import Graph
from refflow.graph.ir.value_errors import may_raise


def eliminate_dead_code(graph: Graph) -> Graph:
    live, kept = {*graph.inputs, *graph.outputs}, []
    for node in reversed(graph.nodes):
        is_needed = any(value.buffer in live for value in node.results)
        if is_needed or not node.is_pure or may_raise(node.call):
            live.update(value.buffer for value in node.operands)
            kept.append(node)
    return graph.with_nodes(reversed(kept))
