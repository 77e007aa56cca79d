"""Puts temporaries in single-assignment form, as far as elementwise writes allow.

`x += y` becomes `z = x + y`, so that later passes find each temporary written only once. If an
input is overwritten several times, as by a hand-written optimizer, only the last write goes to it.
"""

from __future__ import annotations

from dataclasses import replace

from refflow.graph.ir import Buffer, Graph, Node, Value


def rename_overwritten(graph: Graph) -> Graph:
    inputs, filled = set(graph.inputs), set[Buffer]()
    names: dict[Buffer, Buffer] = {}
    last_overwrites = {node.results[0].buffer: node for node in graph.nodes if _overwrites(node)}

    def renamed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(x._replace(buffer=names[x.buffer]) if x.buffer in names else x for x in values)

    nodes = []
    for node in graph.nodes:
        operands, buffer = renamed(node.operands), node.results[0].buffer
        if buffer in inputs and last_overwrites.get(buffer) is node:
            names.pop(buffer, None)
        elif (buffer in filled or buffer in inputs) and _overwrites(node):
            names[buffer] = replace(buffer)
        filled.update(value.buffer for value in node.writes)
        nodes.append(replace(node, results=renamed(node.results), operands=operands))
    return replace(graph, nodes=nodes, outputs=[names.get(x, x) for x in graph.outputs])


def _overwrites(node: Node) -> bool:
    return node.primitive.elementwise and node.results[0].is_whole
