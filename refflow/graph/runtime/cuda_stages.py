"""On a GPU, each stretch of nodes that needs nothing from the host is launched as a CUDA Graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

from refflow._cuda.runtime.graphs import Stretch
from refflow.core.tensor.devices import device
from refflow.graph.ir import Buffer, Node
from refflow.graph.runtime.python_stages import Stage, stage_of

MIN_NODES = 3  # With fewer, launching a CUDA Graph costs as much as launching the kernels.


def stages_of(nodes: Sequence[Node], slots: Mapping[Buffer, int]) -> list[Stage]:
    stages: list[Stage] = []
    for where, group in groupby(nodes, _device_of):
        stretch = list(group)
        launches = [stage_of(node, slots) for node in stretch]
        if where is None or len(stretch) < MIN_NODES:
            stages += launches
            continue
        used = {x.buffer for node in stretch for x in node.values if x.buffer.constant is None}
        written = {slots[x.buffer] for node in stretch for x in node.writes}
        sizes = {slots[buffer]: buffer.nbytes for buffer in used if buffer.nbytes}
        stages.append(Stretch(launches, where, sizes, written))
    return stages


def _device_of(node: Node) -> device | None:
    """Returns the device of a node that runs on one GPU without help from the host, or None."""
    if node.backend.name != "cuda" or node.primitive.effect is not None:
        return None
    devices = {x.meta.device for x in node.values if x.buffer.constant is None}
    return devices.pop() if len(devices) == 1 and node.has_kernel else None
