"""Moves to the prelude whatever depends on constants and steady inputs alone."""

from __future__ import annotations

from dataclasses import replace

from refflow.graph.nodes import Buffer, Graph, Node
from refflow.graph.passes.uses import Uses


def fold_constants(graph: Graph) -> Graph:
    steady = steady_buffers(graph)
    prelude = [node for node in graph.nodes if _can_move(node, steady)]
    rest = [node for node in graph.nodes if not _can_move(node, steady)]
    return replace(graph, prelude=[*graph.prelude, *prelude], nodes=rest)


def steady_buffers(graph: Graph) -> set[Buffer]:
    """Those that hold the same in each replay, for as long as the steady inputs do."""
    uses = Uses(graph)
    steady = {x for x in uses.values if x.constant is not None or uses.is_temporary(x)}
    steady |= graph.steady
    while True:
        count = len(steady)
        for at, node in enumerate(graph.nodes):
            if not _can_move(node, steady):
                steady -= {value.buffer for value in node.writes}
                # The prelude leaves only a buffer's last content.
                steady -= {x for x, _, _ in node.operands if max(uses.writers[x], default=0) > at}
        if len(steady) == count:
            return steady


def _can_move(node: Node, steady: set[Buffer]) -> bool:
    return node.is_pure and all(value.buffer in steady for value in node.values)
