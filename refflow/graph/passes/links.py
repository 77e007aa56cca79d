"""Pointwise nodes as the links of a fusion."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refflow.core.tensor import dtypes
from refflow.graph.nodes import Node, Value
from refflow.ops.fusions import Link, Number

_DTYPES = dtypes.float32, dtypes.float64, dtypes.bool


def can_link(node: Node) -> bool:
    metas = node.call.metas
    is_plain = all(x.dtype in _DTYPES and not x.neg for x in metas)
    return node.primitive in node.backend.links and is_plain


def linked(nodes: Sequence[Node]) -> tuple[list[Value], tuple[Number, ...], tuple[Link, ...]]:
    """The arrays and the numbers that the nodes read from outside, and their links."""
    between = [node.results[0] for node in nodes[:-1]]
    outside = dict.fromkeys(x for node in nodes for x in node.operands if x not in between)
    numbers = [x for x in outside if x.buffer.constant is not None and x.meta.numel == 1]
    arrays = [x for x in outside if x not in numbers]
    slots = [*arrays, *numbers, *between]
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
