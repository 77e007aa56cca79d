"""Puts temporaries in single-assignment form, as far as elementwise writes allow.

`x += y` becomes `z = x + y`, so that later passes find each temporary written only once.
"""

from __future__ import annotations

from dataclasses import replace

from refflow.graph.ir import Buffer, Graph, Node, Value


def rename_overwritten(graph: Graph) -> Graph:
    inputs, filled = set(graph.inputs), set[Buffer]()
    names: dict[Buffer, Buffer] = {}

    def renamed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(x._replace(buffer=names[x.buffer]) if x.buffer in names else x for x in values)

    nodes = []
    for node in graph.nodes:
        operands, buffer = renamed(node.operands), node.results[0].buffer
        if buffer in filled and buffer not in inputs and _overwrites(node):
            names[buffer] = replace(buffer)
        filled.update(value.buffer for value in node.writes)
        nodes.append(replace(node, results=renamed(node.results), operands=operands))
    return replace(graph, nodes=nodes, outputs=[names.get(x, x) for x in graph.outputs])


def _overwrites(node: Node) -> bool:
    return node.primitive.elementwise and node.results[0].is_whole
