"""Common subexpression elimination computes a repeated elementwise node only once."""

from __future__ import annotations

from collections.abc import Hashable

from refflow.graph.ir import Buffer, Graph, Uses, Value


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    uses, nodes = Uses(graph), []
    names: dict[Buffer, Buffer] = {}
    seen: dict[Hashable, int] = {}
    for at, node in enumerate(graph.nodes):
        node = node.with_values(
            [Value(names.get(buffer, buffer), offset, meta) for buffer, offset, meta in node.values]
        )
        result = node.results[0]
        if node.primitive.elementwise and node.is_pure and uses.is_assigned_once(result):
            key = node.backend, node.call.key(), node.operands
            if key in seen and uses.are_unchanged(node.operands, seen[key], at):
                names[result.buffer] = graph.nodes[seen[key]].results[0].buffer
                continue
            seen[key] = at
        nodes.append(node)
    return graph.with_nodes(nodes)
