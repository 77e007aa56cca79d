"""Passes: each takes a graph, and returns one that gives the same results with less work."""

from __future__ import annotations

from refflow.graph.nodes import Graph
from refflow.graph.passes.batch_norm import fold_batch_norms
from refflow.graph.passes.chains import fuse_chains
from refflow.graph.passes.channels_last import put_channels_last
from refflow.graph.passes.constants import fold_constants
from refflow.graph.passes.dead_code import drop_dead_code
from refflow.graph.passes.layers import fuse_layers
from refflow.graph.passes.planning import plan_buffers
from refflow.graph.passes.renaming import rename_overwritten

PASSES = (
    rename_overwritten,
    drop_dead_code,
    fold_batch_norms,
    put_channels_last,
    fuse_layers,
    fold_constants,
    fuse_chains,
    plan_buffers,
)


def improve(graph: Graph) -> Graph:
    for each in PASSES:
        graph = each(graph)
    return graph
