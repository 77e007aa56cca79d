"""Pointwise fusion inlines elementwise nodes into their readers, which become `chain` nodes.

A chain goes through memory once, because its intermediate results stay in the cache or, on a GPU,
in registers. Each of its primitives is a *link*, and rounds its result as it does in eager code.

A node is inlined into all of its readers or into none. They may read it through views. A `cat`
counts as one copy for each piece, so that its readers are split at the pieces' boundaries.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from refflow.core.dispatch.primitive import copy
from refflow.core.tensor import dtypes
from refflow.graph.ir import Graph, Node, Uses, Value
from refflow.graph.ir.views import matching_dims, narrowed, permuted, reindexed
from refflow.ops.fusions import Link, Number, _chain, _pointwise_batch_norm
from refflow.ops.nn import activations
from refflow.ops.nn.normalization.batch_norm import _batch_norm
from refflow.ops.pointwise import arithmetic, division
from refflow.ops.shape.joining import _cat

MAX_LINKS = 16
MAX_RECOMPUTATIONS = 4  # A cheap node's elements are computed at most this often.
MAX_PIECES = 3  # A `cat` of more pieces stays one kernel.
_DTYPES = dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64, dtypes.bool
_CHEAP = copy, arithmetic._add, arithmetic._sub, arithmetic._mul, arithmetic._neg, division._div
# Beside a GPU's memory traffic, these cost nothing either. Each can be the gate of a product.
_CHEAP_ON_GPU = (*_CHEAP, activations._silu, activations._gelu, activations._gelu_tanh)

Chain = list[Node]
"""Nodes in their order of evaluation. Only the last one's result is written to memory."""


def fuse_pointwise(graph: Graph) -> Graph:
    uses = Uses(graph)
    chains: dict[int, list[Chain]] = {}  # Each linkable node has one, and a `cat` one per piece.
    changed: set[int] = set()
    for at, node in reversed(list(enumerate(graph.nodes))):
        if not (pieces := _pieces_of(node)):
            continue
        chains[at] = [[each] for each in pieces]
        if readers := _inlined_into_readers(at, pieces, chains, uses):
            chains |= {at: [], **readers}
            changed |= {at, *readers}
            for value in node.operands:
                uses.readers[value.buffer] = uses.readers[value.buffer] - {at} | readers.keys()
    return graph.replacing({at: list(map(_as_node, chains[at])) for at in changed})


def can_link(node: Node) -> bool:
    is_plain = all(meta.dtype in _DTYPES and not meta.neg for meta in node.call.metas)
    devices = {x.meta.device for x in node.values if not x.is_number}
    is_transfer = node.primitive is copy and len(devices) > 1
    return node.primitive in node.backend.links and is_plain and not is_transfer


def as_links(nodes: Sequence[Node]) -> tuple[list[Value], tuple[Number, ...], tuple[Link, ...]]:
    """Returns the arrays and the constant numbers that the nodes read, and a link for each node."""
    internal = [node.results[0] for node in nodes[:-1]]
    external = dict.fromkeys(x for node in nodes for x in node.operands if x not in internal)
    numbers = [x for x in external if x.is_number]
    arrays = [x for x in external if not x.is_number]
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


def _as_node(chain: Chain) -> Node:
    if len(chain) == 1:
        return chain[0]
    arrays, numbers, links = as_links(chain)
    return chain[-1].derive(_chain, chain[-1].results, arrays, numbers=numbers, links=links)


def _pieces_of(node: Node) -> list[Node]:
    """Returns linkable nodes that together do the work of this one, if there are any."""
    pieces, result = [node], node.results[0]
    if node.primitive is _cat and len(node.operands) <= MAX_PIECES:
        if not all(x.meta.numel for x in node.operands):
            return []
        dim = node.call.attributes["dim"] - result.meta.ndim
        ends = accumulate(x.meta.shape[dim] for x in node.operands)
        pieces = [
            node.derive(copy, [narrowed(result, dim, end - x.meta.shape[dim], end)], x)
            for x, end in zip(node.operands, ends, strict=True)
        ]
    elif node.primitive is _batch_norm and None not in node.arguments.values():
        (x, *vectors), ones = node.operands, (1,) * (result.meta.ndim - 2)
        spread = [v.restrided((*v.meta.shape, *ones), (*v.meta.strides, *ones)) for v in vectors]
        pieces = [
            node.derive(
                _pointwise_batch_norm, [result], x, *spread, eps=node.call.attributes["eps"]
            )
        ]
    return pieces if all(map(can_link, pieces)) else []


def _inlined_into_readers(
    at: int, pieces: list[Node], chains: dict[int, list[Chain]], uses: Uses
) -> dict[int, list[Chain]] | None:
    """Returns the new chains of a node's readers, or None if the node has to stay."""
    node = uses.nodes[at]
    result, buffer = node.results[0], node.results[0].buffer
    if not uses.is_assigned_once(result):
        return None
    found: dict[int, list[Chain]] = {}
    elements_read = 0
    for reader in uses.readers[buffer]:
        is_movable = at < reader and uses.are_unchanged(node.operands, at, reader)
        if not (is_movable and reader in chains and uses.nodes[reader].backend is node.backend):
            return None
        found[reader] = []
        for chain in (part for each in chains[reader] for part in _split(each, node, pieces)):
            for view in dict.fromkeys(x for y in chain for x in y.operands if x.buffer is buffer):
                producers = (_computing(view, piece) for piece in pieces)
                if not (producer := next(filter(None, producers), None)):
                    return None
                elements_read += chain[-1].results[0].meta.numel
                chain = _with_producer(producer, chain)
            if not _can_run(chain):
                return None
            found[reader].append(chain)
    repeats = MAX_RECOMPUTATIONS if _is_cheap_to_recompute(node) else 1
    return found if elements_read <= repeats * result.meta.numel else None


def _is_cheap_to_recompute(node: Node) -> bool:
    """Whether it is simple arithmetic that reads hardly more memory than its result takes."""
    operand_bytes = sum(x.meta.nbytes for x in set(node.operands))
    cheap = _CHEAP_ON_GPU if node.backend.name == "cuda" else _CHEAP
    return node.primitive in cheap and operand_bytes < 1.5 * node.results[0].meta.nbytes


def _split(chain: Chain, node: Node, pieces: list[Node]) -> list[Chain]:
    """Splits a chain that reads all of a `cat`, or its transpose, into one for each piece."""
    whole, shape = node.results[0], chain[-1].results[0].meta.shape
    view = next((x for each in chain for x in each.operands if x.buffer is whole.buffer), None)
    if len(pieces) == 1 or not view or view.meta.shape != shape or len(shape) != whole.meta.ndim:
        return [chain]
    if (order := matching_dims(view, whole)) is None:
        return [chain]
    dim = node.call.attributes["dim"] - len(shape)
    ends = list(accumulate(each.results[0].meta.shape[dim] for each in pieces))
    return [
        [
            each.with_values([narrowed(permuted(x, shape, order), dim, *span) for x in each.values])
            for each in chain
        ]
        for span in pairwise([0, *ends])
    ]


def _computing(view: Value, node: Node) -> Node | None:
    """Returns a node that computes only this view of an elementwise node's result, if one can."""
    operands = [x if x.is_number else reindexed(x, node.results[0], view) for x in node.operands]
    is_possible = None not in operands and reindexed(node.results[0], node.results[0], view)
    return node.with_values([view, *filter(None, operands)]) if is_possible else None


def _with_producer(producer: Node, chain: Chain) -> Chain:
    """Puts a node in front of a chain that reads its result, and leaves out plain copies."""
    (view,), (result,) = producer.results, chain[-1].results
    if _is_plain_copy(producer):
        source = producer.operands[0]
        return [
            each.with_values([source if x == view else x for x in each.values]) for each in chain
        ]
    if len(chain) == 1 and _is_plain_copy(chain[0]) and view.meta.shape == result.meta.shape:
        return [producer.with_values([result, *producer.operands])]
    return [producer, *chain]


def _is_plain_copy(node: Node) -> bool:
    return node.primitive is copy and node.results[0].meta.dtype is node.operands[0].meta.dtype


def _can_run(chain: Chain) -> bool:
    """Whether a chain has a kernel. It writes as it reads, so any overlap must be exact."""
    (result,), (arrays, _, _) = chain[-1].results, as_links(chain)
    is_safe = all(x == result or x.buffer is not result.buffer for x in arrays)
    is_sized = len(chain) == 1 or (len(chain) <= MAX_LINKS and bool(arrays))
    return is_safe and is_sized and _as_node(chain).has_kernel
