"""Pointwise nodes that feed each other become one, which goes through memory only once."""

from __future__ import annotations

from refflow.graph.nodes import Graph, Node
from refflow.graph.passes.links import can_link, linked
from refflow.graph.passes.uses import Uses
from refflow.ops.fusions import _chain

MOST_LINKS = 16


def fuse_chains(graph: Graph) -> Graph:
    uses, nodes = Uses(graph), dict(enumerate(graph.nodes))
    for last in reversed(range(len(graph.nodes))):
        if last in nodes and can_link(nodes[last]):
            members, nodes[last] = _longest_chain(last, uses)
            for at in members - {last}:
                del nodes[at]
    return graph.with_nodes(nodes.values())


def _longest_chain(last: int, uses: Uses) -> tuple[set[int], Node]:
    """Grows backwards from a node. Its backend may decline a chain, yet take a longer one."""
    members, end = {last}, uses.nodes[last]
    best = {last}, end
    while len(members) < MOST_LINKS and (feeders := _feeders(members, uses)):
        members.add(max(feeders))
        arrays, numbers, links = linked([uses.nodes[at] for at in sorted(members)])
        chain = end.beside(_chain, end.results, arrays, numbers=numbers, links=links)
        if arrays and chain.has_kernel:
            best = set(members), chain
    return best


def _feeders(members: set[int], uses: Uses) -> list[int]:
    """The nodes that could join."""
    last, found = max(members), []
    result = uses.nodes[last].results[0]
    for value in {x for at in members for x in uses.nodes[at].operands}:
        if not uses.is_private(value) or not uses.readers[value.buffer] <= members:
            continue
        node = uses.nodes[at := uses.writers[value.buffer][0]]
        is_alike = node.backend is uses.nodes[last].backend and can_link(node)
        # The chain writes its result while it still reads, so they may meet only in step.
        is_apart = all(x == result or x.buffer is not result.buffer for x in node.operands)
        if at not in members and is_alike and is_apart and value.meta.shape == result.meta.shape:
            found += [at] if uses.stay_the_same(node.operands, at, last) else []
    return found
