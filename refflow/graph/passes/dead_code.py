"""Drops the nodes whose results nobody reads."""

from __future__ import annotations

from refflow.core.primitive import Kind, uninitialised
from refflow.graph.nodes import Graph, Node

_ALWAYS_SUCCEED = Kind.POINTWISE, Kind.COMPARES, Kind.SELECTS, Kind.SUMS


def drop_dead_code(graph: Graph) -> Graph:
    read, kept = {*graph.inputs, *graph.outputs}, []
    for node in reversed(graph.nodes):
        if node.primitive is uninitialised or (node.call.is_empty and node.is_pure):
            continue
        if not node.is_pure or may_raise(node) or any(x.buffer in read for x in node.results):
            read.update(value.buffer for value in node.operands)
            kept.append(node)
    return graph.with_nodes(reversed(kept))


def may_raise(node: Node) -> bool:
    """An integer may be a bad index or divisor, and a matrix may be singular."""
    kinds = [value.layout.dtype for value in node.values]
    has_integers = not all(each.is_inexact or each.name == "bool" for each in kinds)
    is_algebra = node.primitive.body.__module__.startswith("refflow.ops.linalg")
    return has_integers or (is_algebra and node.primitive.kind not in _ALWAYS_SUCCEED)
