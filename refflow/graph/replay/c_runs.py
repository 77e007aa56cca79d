"""On the fast backend, one call of C runs all the nodes up to the next that needs Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby

from refflow._fast import backend
from refflow._fast.runtime.programs import Listing, Place, runs_in_c
from refflow.graph.nodes import Buffer, Node
from refflow.graph.replay import plain


def stages_of(nodes: Sequence[Node], slots: Mapping[Buffer, int]) -> list[plain.Stage]:
    stages: list[plain.Stage] = []
    for in_c, group in groupby(nodes, lambda node: runs_in_c(node.backend, node.call)):
        run = list(group)
        stages += [_in_c(run, slots)] if in_c else [plain.stage_of(x, slots) for x in run]
    return stages


def _in_c(nodes: list[Node], slots: Mapping[Buffer, int]) -> plain.Stage:
    """A node at which C gives up runs again in Python, which knows what to do or to raise."""
    calls = [
        (
            node.call,
            [Place(slots[buffer], offset, meta) for buffer, offset, meta in node.values],
        )
        for node in nodes
    ]
    listing = Listing(backend, calls)
    in_python = cache(lambda at: plain.stage_of(nodes[at], slots))

    def run(frame: plain.Frame) -> None:
        stopped = listing.run(frame, 0)
        while stopped < len(nodes):
            in_python(stopped)(frame)
            stopped = listing.run(frame, stopped + 1)

    return run
