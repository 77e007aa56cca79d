"""`GradientEdge`, which names a place in the autograd graph without keeping a tensor alive."""

from __future__ import annotations

from typing import Any, NamedTuple

from refflow.core.autograd.nodes import AccumulateGrad, Node
from refflow.core.autograd.vjp import CallNode
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor
from refflow.core.tensor.base import wrap
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.storage import Storage


class GradientEdge(NamedTuple):
    """An output of a node. `backward` and `grad` take it in place of a tensor."""

    node: Node
    output_nr: int
    ownership_token: Any = None

    def _stand_in(self, gradient: Any) -> Tensor:
        """Returns a tensor without memory that has this edge, for a backward pass to start from."""
        if isinstance(self.node, CallNode):
            meta = self.node.call.results[self.output_nr]
        elif isinstance(self.node, AccumulateGrad) and self.node.variable is not None:
            meta = self.node.variable._desc
        else:  # Other nodes do not describe their outputs.
            meta = getattr(gradient, "_desc", None) or dense((), get_default_dtype(), CPU)
        tensor = wrap(Storage(meta.nbytes), 0, meta)
        tensor._edge = self.node, self.output_nr
        return tensor


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    """Returns the place in the graph at which the tensor's gradient arrives."""
    return GradientEdge(*tensor._recorded_edge("get_gradient_edge"))
