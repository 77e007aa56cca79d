"""Pointwise fusion turns elementwise nodes that feed each other into one `chain` node.

A chain goes through memory once, because its intermediate results stay in the cache or, on a GPU,
in registers. Each of its primitives is a *link*.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refflow.core.tensor import dtypes
from refflow.graph.ir import Graph, Node, Uses, Value
from refflow.ops.fusions import Link, Number, _chain

MAX_LINKS = 16
_DTYPES = dtypes.float32, dtypes.float64, dtypes.bool


def fuse_pointwise(graph: Graph) -> Graph:
    uses, nodes = Uses(graph), dict(enumerate(graph.nodes))
    for last in reversed(range(len(graph.nodes))):
        if last in nodes and can_link(nodes[last]):
            members, nodes[last] = _longest_chain(last, uses)
            for at in members - {last}:
                del nodes[at]
    return graph.with_nodes(nodes.values())


def can_link(node: Node) -> bool:
    is_plain = all(meta.dtype in _DTYPES and not meta.neg for meta in node.call.metas)
    return node.primitive in node.backend.links and is_plain


def as_links(nodes: Sequence[Node]) -> tuple[list[Value], tuple[Number, ...], tuple[Link, ...]]:
    """Returns the arrays and the constant numbers that the nodes read, and a link for each node."""
    internal = [node.results[0] for node in nodes[:-1]]
    external = dict.fromkeys(x for node in nodes for x in node.operands if x not in internal)
    numbers = [x for x in external if x.buffer.constant is not None and x.meta.numel == 1]
    arrays = [x for x in external if x not in numbers]
    slots = [*arrays, *numbers, *internal]
    links = [
        Link(
            node.primitive,
            node.results[0].meta.dtype,
            tuple(map(slots.index, node.operands)),
            tuple(node.call.attributes.items()),
        )
        for node in nodes
    ]
    return arrays, tuple(map(_number, numbers)), tuple(links)


def _number(value: Value) -> Number:
    assert value.buffer.constant is not None
    dtype, memory = value.meta.dtype, value.buffer.constant.host_bytes()
    return Number(np.frombuffer(memory, dtype.numpy, 1, value.offset).item(), dtype)


def _longest_chain(last: int, uses: Uses) -> tuple[set[int], Node]:
    """Grows a chain backwards from a node. A backend may decline a chain, yet take a longer one."""
    members, end = {last}, uses.nodes[last]
    best = {last}, end
    while len(members) < MAX_LINKS and (producers := _fusable_producers(members, uses)):
        members.add(max(producers))
        arrays, numbers, links = as_links([uses.nodes[at] for at in sorted(members)])
        chain = end.derive(_chain, end.results, arrays, numbers=numbers, links=links)
        if arrays and chain.has_kernel:
            best = set(members), chain
    return best


def _fusable_producers(members: set[int], uses: Uses) -> list[int]:
    """The nodes whose results only the chain reads, and that can move to the chain's position."""
    last, found = max(members), []
    result = uses.nodes[last].results[0]
    for value in {x for at in members for x in uses.nodes[at].operands}:
        if not uses.is_private(value) or not uses.readers[value.buffer] <= members:
            continue
        node = uses.nodes[at := uses.writers[value.buffer][0]]
        if (
            at not in members
            and node.backend is uses.nodes[last].backend
            and can_link(node)
            and value.meta.shape == result.meta.shape
            # The chain writes its result while it still reads, so they may only overlap exactly.
            and all(x == result or x.buffer is not result.buffer for x in node.operands)
            and uses.are_unchanged(node.operands, at, last)
        ):
            found.append(at)
    return found
