"""The intermediate representation that both front ends make and that all passes work on."""

from refflow.graph.ir.nodes import Buffer, Graph, Node, Value
from refflow.graph.ir.uses import Uses

__all__ = ["Buffer", "Graph", "Node", "Uses", "Value"]
