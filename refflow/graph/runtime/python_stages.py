"""The plain way to run a node: make tensors for its values, and call its kernel from Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from refflow.core.tensor import Tensor
from refflow.core.tensor.tensor import wrap
from refflow.graph.ir import Buffer, Node

Frame = list[Tensor]
"""The memory of one run. It has a tensor for each buffer, which starts where the buffer does."""

Stage = Callable[[Frame], None]
"""Runs one or more nodes."""


def stage_of(node: Node, slots: Mapping[Buffer, int]) -> Stage:
    """Makes a stage of one node. `slots` gives each buffer's position in the frame."""
    kernel = node.backend.find(node.call) or node.backend.fallback(node.call)
    # Equal values become the same tensor, which is how a kernel knows that it works in place.
    distinct = {value: at for at, value in enumerate(dict.fromkeys(node.values))}
    places = [(slots[buffer], offset, meta) for buffer, offset, meta in distinct]
    order = [distinct[value] for value in node.values]
    written = [slots[value.buffer] for value in node.writes]

    def run(frame: Frame) -> None:
        tensors = [
            wrap(frame[slot]._storage, frame[slot]._offset + offset, meta)
            for slot, offset, meta in places
        ]
        try:
            kernel(*[tensors[at] for at in order])
        except Exception as error:
            error.add_note(f"It was raised in a graph, by {node.line or node.primitive.name}.")
            raise
        for slot in written:
            frame[slot]._storage.writes += 1

    return run
