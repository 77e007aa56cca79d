"""On a GPU, each stretch of nodes that needs nothing from the host is launched as a CUDA Graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

from refflow._cuda.runtime.graphs import Stretch
from refflow.core.tensor.devices import device
from refflow.graph.nodes import Buffer, Node
from refflow.graph.replay import plain

FEWEST_NODES = 3  # below that, a graph's own launch and its checks cost as much


def stages_of(nodes: Sequence[Node], slots: Mapping[Buffer, int]) -> list[plain.Stage]:
    stages: list[plain.Stage] = []
    for on, group in groupby(nodes, _device_of):
        stretch = list(group)
        own = [plain.stage_of(node, slots) for node in stretch]
        if on is None or len(stretch) < FEWEST_NODES:
            stages += own
            continue
        used = {x.buffer for node in stretch for x in node.values if x.buffer.constant is None}
        written = {x.buffer for node in stretch for x in node.writes}
        sizes = {slots[buffer]: buffer.nbytes for buffer in used if buffer.nbytes}
        stages.append(Stretch(own, on, sizes, {slots[buffer] for buffer in written}))
    return stages


def _device_of(node: Node) -> device | None:
    """Where a node runs, if that is on one GPU and with no help from the host."""
    if node.backend.name != "cuda" or node.primitive.effect is not None:
        return None
    devices = {x.meta.device for x in node.values if x.buffer.constant is None}
    return devices.pop() if len(devices) == 1 and node.has_kernel else None
