"""On the fast backend, one call of C runs all the nodes up to the next that needs Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import groupby

from refflow._fast.programs import Listing, Place, Transcript, transcribe
from refflow.core.primitive import Kind
from refflow.graph.nodes import Buffer, Node
from refflow.graph.replay import plain


def stages_of(nodes: Sequence[Node], slots: Mapping[Buffer, int]) -> list[plain.Stage]:
    pairs = [(node, _transcript(node, slots)) for node in nodes]
    stages: list[plain.Stage] = []
    for in_python, group in groupby(pairs, lambda pair: pair[1] is None):
        run = list(group)
        if in_python:
            stages += [plain.stage_of(node, slots) for node, _ in run]
        else:
            stages.append(_in_c([node for node, _ in run], [x for _, x in run if x], slots))
    return stages


def _transcript(node: Node, slots: Mapping[Buffer, int]) -> Transcript | None:
    if node.primitive.kind in (Kind.DRAWS, Kind.COMMUNICATES) or node.call.is_empty:
        return None
    places = [Place(slots[buffer], offset, layout) for buffer, offset, layout in node.values]
    return transcribe(partial(node.backend.find, node.call), places)


def _in_c(
    nodes: list[Node], transcripts: list[Transcript], slots: Mapping[Buffer, int]
) -> plain.Stage:
    """A node at which C gives up runs again in Python, which knows what to do or to raise."""
    listing = Listing(transcripts)
    in_python = cache(lambda at: plain.stage_of(nodes[at], slots))

    def run(frame: plain.Frame) -> None:
        stopped = listing.run(frame, 0)
        while stopped < len(nodes):
            in_python(stopped)(frame)
            stopped = listing.run(frame, stopped + 1)

    return run
