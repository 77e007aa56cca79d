"""The passes. Each takes a graph, and returns one that gives the same results with less work."""

from __future__ import annotations

from refflow.graph.ir import Graph
from refflow.graph.passes.batch_norm_folding import fold_batch_norms
from refflow.graph.passes.channels_last import use_channels_last
from refflow.graph.passes.common_subexpressions import eliminate_common_subexpressions
from refflow.graph.passes.constant_folding import fold_constants
from refflow.graph.passes.dead_code import eliminate_dead_code
from refflow.graph.passes.layer_fusion import fuse_layers
from refflow.graph.passes.memory_planning import plan_memory
from refflow.graph.passes.patterns import rewrite_patterns
from refflow.graph.passes.pointwise_fusion import fuse_pointwise
from refflow.graph.passes.single_assignment import rename_overwritten

PASSES = (
    rename_overwritten,
    eliminate_dead_code,
    eliminate_common_subexpressions,
    rewrite_patterns,
    fold_batch_norms,
    use_channels_last,
    fuse_layers,
    fold_constants,
    fuse_pointwise,
    plan_memory,
)


def optimize(graph: Graph) -> Graph:
    for each in PASSES:
        graph = each(graph)
    return graph
