"""The autograd graph: its nodes and the edges between them."""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refflow.core.autograd.hooks import Hooks, RemovableHandle
from refflow.core.tensor.metadata import TensorMeta, same_ints

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor

tick = itertools.count().__next__

tracing_origins: list[None] = []
"""This list is non-empty while anomaly detection is on."""


class NodeHooks:
    """Everything that users have attached to a node. Most nodes have none."""

    def __init__(self) -> None:
        self.on_output: dict[int, Hooks] = {}  # The hooks of `Tensor.register_hook`, by output.
        # The tensors that called `retain_grad`, by output.
        self.retained: dict[int, weakref.ref[Tensor]] = {}
        self.before = Hooks()
        self.after = Hooks()
        self.metadata: dict[Any, Any] = {}
        self.origin: traceback.StackSummary | None = None  # The stack trace of the forward call.


def with_origin() -> NodeHooks:
    hooks, frames = NodeHooks(), traceback.walk_stack(sys._getframe())
    hooks.origin = traceback.StackSummary.extract(frames, lookup_lines=False)
    return hooks


class Node:
    """One step of the backward pass. Its edges point to the nodes of its inputs."""

    __slots__ = ("__weakref__", "hooks", "inputs", "order")

    def __init__(self, inputs: tuple[Edge | None, ...]) -> None:
        self.connect(inputs)

    def connect(self, inputs: tuple[Edge | None, ...]) -> None:
        self.inputs = inputs  # An input that needs no gradient has None.
        self.order = tick()  # Nodes that were created later run first.
        self.hooks = with_origin() if tracing_origins else None

    @property
    def outputs(self) -> int:
        return 1

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        """Maps the gradients of the outputs to the gradient of each input that is `needed`."""
        raise NotImplementedError

    def takes_undefined(self) -> bool:
        """Whether `backward` is called even if no output has a gradient."""
        return False

    def release(self) -> None:
        """Frees the saved tensors."""

    @property
    def is_released(self) -> bool:
        return False

    def released(self) -> RuntimeError:
        return RuntimeError(
            f"cannot go backward through {self.name()} a second time: the first pass freed its "
            "saved tensors. Pass retain_graph=True to that pass to keep them."
        )

    def name(self) -> str:
        return type(self).__name__

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.inputs)

    @property
    def metadata(self) -> dict[Any, Any]:
        """A dictionary in which programs may keep whatever they like."""
        return self.own_hooks().metadata

    def _sequence_nr(self) -> int:
        return self.order

    def own_hooks(self) -> NodeHooks:
        self.hooks = self.hooks or NodeHooks()
        return self.hooks

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Calls `hook(grad_outputs)` before this node runs. It may return new `grad_outputs`."""
        return self.own_hooks().before.add(hook)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Calls `hook(grad_inputs, grad_outputs)` after this node runs.

        The hook may return new `grad_inputs`.
        """
        return self.own_hooks().after.add(hook)

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"


Edge = tuple[Node, int]
"""Where a tensor's gradient goes: the node that produced the tensor, and which output it is."""


class AccumulateGrad(Node):
    """The node of a leaf tensor. It adds the incoming gradient to the leaf's `.grad`."""

    __slots__ = ("_leaf", "accumulated")

    def __init__(self, leaf: Tensor | None) -> None:
        super().__init__(())
        # The reference is weak because the leaf holds this node.
        self._leaf = None if leaf is None else weakref.ref(leaf)
        self.accumulated = Hooks()

    @property
    def variable(self) -> Tensor | None:
        return None if self._leaf is None else self._leaf()


class Outputs(Node):
    """Forwards the gradients of a composite op's outputs, so that hooks see them all together."""

    __slots__ = ("op",)

    def __init__(self, edges: tuple[Edge | None, ...], op: str) -> None:
        super().__init__(edges)
        self.op = op

    @property
    def outputs(self) -> int:
        return len(self.inputs)

    def name(self) -> str:
        return backward_name(self.op)

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        return list(grads)


def join_outputs(outputs: Sequence[Tensor], op: str) -> None:
    """Gives all outputs that require grad one shared node."""
    recorded = [x for x in outputs if x.requires_grad]
    if len(recorded) > 1:
        node = Outputs(tuple(x._current_edge() for x in recorded), op)
        for position, x in enumerate(recorded):
            x._attach((node, position))


def backward_name(op: str) -> str:
    return op.title().replace("_", "") + "Backward0"


class ZeroDerivative(Node):
    """Passes its gradient to its first input, and zeros to the other inputs."""

    __slots__ = ("metas",)

    def __init__(self, edges: tuple[Edge | None, ...], metas: Sequence[TensorMeta]) -> None:
        super().__init__(edges)
        self.metas = metas

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        (grad,) = grads
        assert grad is not None
        zeros = [
            grad.new_zeros(each.shape, dtype=each.dtype, device=each.device) if wanted else None
            for each, wanted in zip(self.metas, needed[1:], strict=True)
        ]
        return [grad, *zeros]


def constant_in(value: Tensor, edges: Sequence[Edge | None], metas: Sequence[TensorMeta]) -> Tensor:
    """Records `value` as a function of the tensors at `edges`, with a derivative of zero."""
    recorded = value._alias()
    recorded._attach((ZeroDerivative((value._current_edge(), *edges), metas), 0))
    return recorded


def unbroadcast(grad: Tensor, meta: TensorMeta) -> Tensor:
    """Undoes broadcasting and promotion, so that a gradient has its tensor's shape and dtype."""
    found = grad._desc
    if not same_ints(found.shape, meta.shape):
        grad = grad.sum_to_size(meta.shape)
    if found.dtype is not meta.dtype or found.device is not meta.device:
        if found.dtype.is_complex and not meta.dtype.is_complex:
            grad = grad.real
        grad = grad.to(meta.device, meta.dtype)
    return grad
