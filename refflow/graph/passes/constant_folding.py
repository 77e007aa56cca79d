"""Constant folding moves the nodes that depend only on constants and weights to the prelude."""

from __future__ import annotations

from dataclasses import replace

from refflow.core.dispatch.primitive import Rounding
from refflow.graph.ir import Buffer, Graph, Node, Uses
from refflow.graph.ir.value_errors import may_raise


def fold_constants(graph: Graph) -> Graph:
    invariant = invariant_buffers(graph)
    prelude = [node for node in graph.nodes if _is_foldable(node, invariant)]
    rest = [node for node in graph.nodes if not _is_foldable(node, invariant)]
    return replace(graph, prelude=[*graph.prelude, *prelude], nodes=rest)


def invariant_buffers(graph: Graph) -> set[Buffer]:
    """Returns the buffers that hold the same values in each run, for as long as the weights do."""
    uses = Uses(graph)
    invariant = {x for x in uses.values if x.constant is not None or uses.is_temporary(x)}
    invariant |= {x for x in graph.weights if not uses.writers[x]}
    while True:
        count = len(invariant)
        for at, node in enumerate(graph.nodes):
            if not _is_foldable(node, invariant):
                invariant -= {value.buffer for value in node.writes}
                # The prelude leaves only a buffer's last content, and not the one read here.
                invariant -= {
                    x for x, _, _ in node.operands if max(uses.writers[x], default=0) > at
                }
        if len(invariant) == count:
            return invariant


def _is_foldable(node: Node, invariant: set[Buffer]) -> bool:
    """Whether a node only prepares a weight or a table. A model's layers are never folded.

    Otherwise a batch that is used twice would pass for a weight, and its activations be kept.
    """
    if not all(value.buffer in invariant for value in node.values) or not node.is_pure:
        return False
    primitive = node.primitive
    is_layer = primitive.rounding is Rounding.SUM or (
        primitive.is_decomposition and not primitive.elementwise
    )
    return not is_layer and not may_raise(node.call)
