"""The plain way to run nodes: make their tensors, and call their kernels one by one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.primitive import uninitialised
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor
from refflow.core.tensor.tensor import wrap
from refflow.graph.nodes import Buffer, Node
from refflow.graph.recorder import python

Frame = list[Tensor]
"""For each buffer of one replay, a tensor that starts where the buffer does."""

Stage = Callable[[Frame], None]
_NODE = "_graph_node"


def kernel_of(node: Node) -> Kernel:
    call, backend = node.call, node.backend
    if call.primitive is python:
        function = call.attributes["callback"].function
        return lambda result: arrays.memory_of(result).__setitem__(..., function())
    if call.primitive is uninitialised or call.is_empty:
        return lambda *tensors: None
    return backend.find(call) or backend.fallback(call)


def arguments_of(node: Node, slots: Mapping[Buffer, int]) -> Callable[[Frame], Sequence[Tensor]]:
    """Equal values become one tensor, which is how a kernel knows that it works in place."""
    distinct = list(dict.fromkeys(node.values))
    places = [(slots[buffer], offset, meta) for buffer, offset, meta in distinct]
    order = None if len(distinct) == len(node.values) else [*map(distinct.index, node.values)]

    def arguments(frame: Frame) -> Sequence[Tensor]:
        made = [wrap(frame[at]._storage, frame[at]._offset + shift, x) for at, shift, x in places]
        return [made[at] for at in order] if order else made

    return arguments


def failed_node(error: Exception) -> Node | None:
    """Takes from an error the node whose kernel raised it."""
    node: Node | None = vars(error).pop(_NODE, None)
    return node


def stage_of(node: Node, slots: Mapping[Buffer, int]) -> Stage:
    kernel, arguments = kernel_of(node), arguments_of(node, slots)
    written = [slots[value.buffer] for value in node.writes]

    def run(frame: Frame) -> None:
        try:
            kernel(*arguments(frame))
        except Exception as error:
            error.add_note(f"in a compiled graph, from {node.line or node.primitive.name}")
            vars(error)[_NODE] = node
            raise
        for at in written:
            frame[at]._storage.writes += 1

    return run
