"""Estimates whether queueing pays, so that compiled code is not slower than eager code.

Queueing a call on the CPU costs a microsecond or two, which small tensors cannot win back. The
estimates count bytes of memory traffic. They use no clock, so that runs are reproducible.
"""

from __future__ import annotations

import math

from refflow.graph.ir import Graph
from refflow.ops.fusions import _layer

QUEUEING_BYTES = 1 << 15  # A core moves about this much in the time that queueing a call takes.
MAX_LOSSES = 16
SKIPPED_CALLS = 1024
LARGE_LOSS = 256 * QUEUEING_BYTES  # Each loss of this size counts as one more call.


class Account:
    """After `MAX_LOSSES` calls in a row that gained nothing, `SKIPPED_CALLS` calls run eagerly."""

    def __init__(self) -> None:
        self._losses, self._calls_to_skip = 0.0, 0

    def skips_queue(self) -> bool:
        self._calls_to_skip -= 1
        return self._calls_to_skip >= 0

    def settle(self, gain: float) -> None:
        """Records the net gain of a call that used the queue."""
        self._losses = 0 if gain > 0 else self._losses + 1 - gain / LARGE_LOSS
        if self._losses >= MAX_LOSSES:
            self._losses, self._calls_to_skip = 0, SKIPPED_CALLS


def net_gain(original: Graph, optimized: Graph) -> float:
    """Returns the traffic that one run of the optimised graph saves, less the cost of queueing."""
    if any(node.backend.name == "cuda" for node in original.nodes):
        return math.inf  # A launch costs more than queueing does.
    # Eager layers pack an operand in each call. Planned memory is more often found in the cache.
    packing = sum(2 * x.operands[1].meta.nbytes for x in optimized.nodes if x.primitive is _layer)
    locality = sum(x.results[0].meta.nbytes for x in optimized.nodes) / 8
    saved = _traffic(original) - _traffic(optimized) + packing + locality
    return saved - QUEUEING_BYTES * len(original.nodes)


def _traffic(graph: Graph) -> int:
    metas = [meta for node in graph.nodes for meta in node.call.metas]
    return sum(min(meta.nbytes, meta.numel * meta.itemsize) for meta in metas)
