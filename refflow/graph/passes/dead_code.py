"""Drops the nodes whose results nobody reads."""

from __future__ import annotations

from refflow.core.dispatch.primitive import Rounding, uninitialised
from refflow.core.tensor import dtypes
from refflow.graph.nodes import Graph, Node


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
    kinds = [value.meta.dtype for value in node.values]
    has_integers = not all(each.is_inexact or each is dtypes.bool for each in kinds)
    return has_integers or node.primitive.rounding is Rounding.SOLVE
