"""On the fast backend, one call of C runs all the nodes up to the next one that needs Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby

from refflow._fast import backend
from refflow._fast.runtime.programs import Listing, Place, runs_in_c
from refflow.graph.ir import Buffer, Node
from refflow.graph.runtime.python_stages import Frame, Stage, stage_of


def stages_of(nodes: Sequence[Node], slots: Mapping[Buffer, int]) -> list[Stage]:
    stages: list[Stage] = []
    for is_native, group in groupby(nodes, lambda node: runs_in_c(node.backend, node.call)):
        run = list(group)
        stages += [_c_stage(run, slots)] if is_native else [stage_of(x, slots) for x in run]
    return stages


def _c_stage(nodes: list[Node], slots: Mapping[Buffer, int]) -> Stage:
    """Makes one stage of the nodes. A node whose values C declines runs in Python instead."""
    calls = [
        (node.call, [Place(slots[buffer], offset, meta) for buffer, offset, meta in node.values])
        for node in nodes
    ]
    listing, count = Listing(backend, calls), len(nodes)
    python_stage = cache(lambda at: stage_of(nodes[at], slots))

    def run(frame: Frame) -> None:
        stopped = listing.run(frame, 0)
        while stopped < count:
            python_stage(stopped)(frame)
            stopped = listing.run(frame, stopped + 1)

    return run
