"""The recorded graph: nodes, the edges between them, and the tensors that they save."""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refflow.core import dtypes, modes
from refflow.core.capturing import CONSTANT, refuse
from refflow.core.hooks import Hooks, RemovableHandle
from refflow.core.layout import Layout

if TYPE_CHECKING:
    from refflow.core.tensor import Tensor

tick = itertools.count().__next__

# As with `modes.unusual`, one entry for each open block, so that the usual case tests one list.
tracing_origins: list[None] = []  # of `detect_anomaly`
packing: list[None] = []  # of `saved_tensors_hooks`, in any thread


class NodeHooks:
    """Everything that users have attached to a node. Most nodes have none."""

    def __init__(self) -> None:
        self.on_output: dict[int, Hooks] = {}  # `Tensor.register_hook`, by output
        self.retained: dict[int, weakref.ref[Tensor]] = {}  # `Tensor.retain_grad`, by output
        self.before = Hooks()
        self.after = Hooks()
        self.origin: traceback.StackSummary | None = None  # the calls that made the node


def with_origin() -> NodeHooks:
    hooks, frames = NodeHooks(), traceback.walk_stack(sys._getframe(1))
    hooks.origin = traceback.StackSummary.extract(frames, lookup_lines=False)
    return hooks


class Node:
    """One step of the backward pass. Edges point from a result to its inputs, never back."""

    __slots__ = ("__weakref__", "hooks", "inputs", "order")

    def __init__(self, inputs: tuple[Edge | None, ...]) -> None:
        self.inputs = inputs  # None for an input that wants no gradient
        self.order = tick()  # later nodes run first
        self.hooks = with_origin() if tracing_origins else None

    @property
    def outputs(self) -> int:
        return 1

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        """From the gradient of each output, that of each input which is `needed`."""
        raise NotImplementedError

    def release(self) -> None:
        """Lets go of saved tensors."""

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

    def own_hooks(self) -> NodeHooks:
        refuse("uses a backward hook, or retain_grad()")
        self.hooks = self.hooks or NodeHooks()
        return self.hooks

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Calls `hook(grad_outputs)` before this node runs. It may return others."""
        return self.own_hooks().before.add(hook)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Calls `hook(grad_inputs, grad_outputs)` after it. It may return other `grad_inputs`."""
        return self.own_hooks().after.add(hook)

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"


Edge = tuple[Node, int]
"""Where a tensor's gradient goes: to the node that made it, as that node's nth output."""


class AccumulateGrad(Node):
    """Where the graph ends: adds the gradient that arrives to a leaf's `.grad`."""

    __slots__ = ("_leaf", "accumulated")

    def __init__(self, leaf: Tensor | None) -> None:
        super().__init__(())
        self._leaf = None if leaf is None else weakref.ref(leaf)  # the leaf holds this node
        self.accumulated = Hooks()

    @property
    def variable(self) -> Tensor | None:
        return None if self._leaf is None else self._leaf()


class Saved:
    """A tensor as it was when a node saved it. Unpacking it fails if it was overwritten since."""

    __slots__ = ("output", "tensor", "version")

    def __init__(self, tensor: Tensor, output: int | None = None) -> None:
        self.output = output  # its place among the node's own outputs, if it is one
        self.version = tensor._counter.version
        edge = tensor._current_edge() if output is None else None
        if edge and type(edge[0]) is AccumulateGrad:
            self.tensor = tensor
        else:  # the tensor itself leads back to the node, or may come to: that would be a cycle
            self.tensor = tensor._alias()
            self.tensor._edge = edge

    def unpack(self, node: Node) -> Tensor:
        tensor = self.tensor
        if tensor._counter.version != self.version:
            raise RuntimeError(
                f"{node.name()} needs a {tensor.dtype.name} tensor of shape {tuple(tensor.shape)} "
                "that has been modified by an inplace operation: it is at version "
                f"{tensor._counter.version}; expected version {self.version}"
            )
        if self.output is not None and tensor.dtype.is_inexact and modes.thread.grad_enabled:
            tensor = tensor._alias()
            tensor._attach((node, self.output))
        return tensor


class SavedAsItIs(Saved):
    """Keeps the very object, with its class and attributes, for the author of a `Function`."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        self.output, self.tensor, self.version = None, tensor, tensor._counter.version


class Packed(Saved):
    """What a user's hook made of a saved tensor, and the hook that gives the tensor back."""

    __slots__ = ("edge", "is_mask", "packed", "restore")

    def __init__(self, tensor: Tensor, output: int | None) -> None:
        refuse("packs saved tensors, as checkpointing does")
        self.output = output
        self.edge = None if output is not None else tensor._current_edge()
        thread = modes.thread
        outer = thread.packers, thread.grad_enabled
        pack, self.restore = thread.packers[-1]
        self.is_mask, version = tensor.dtype is dtypes.bool, tensor._counter.version
        try:  # a result is handed over without its history, which would make a cycle
            thread.packers, thread.grad_enabled = (), False
            self.packed = pack(tensor if output is None else tensor._alias())
        finally:
            thread.packers, thread.grad_enabled = outer
        if tensor._counter.version != version:
            raise RuntimeError("a pack hook modified its input in place, which is not allowed")

    def unpack(self, node: Node) -> Tensor:
        found = self.restore(self.packed)
        if not hasattr(found, "_alias"):
            raise TypeError(f"an unpack hook must return a tensor, not {type(found).__name__}")
        tensor: Tensor = found.bool() if self.is_mask else found
        is_result = self.output is not None and tensor.dtype.is_inexact
        if not is_result and tensor._current_edge() == self.edge:
            return tensor
        tensor = tensor._alias()
        tensor._attach((node, self.output or 0) if is_result else self.edge)
        return tensor


def saving(tensor: Tensor, output: int | None = None) -> Saved:
    """Hooks do not see the Python numbers that an op has turned into tensors."""
    is_packed = packing and modes.thread.packers and not _is_number(tensor)
    return (Packed if is_packed else Saved)(tensor, output)


def _is_number(tensor: Tensor) -> bool:
    return not tensor.ndim and getattr(tensor._storage, "mark", None) is CONSTANT


class Outputs(Node):
    """Passes on the gradients of a composite's outputs, so that its hooks see them together."""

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
    """Gives the outputs that require grad one node."""
    recorded = [x for x in outputs if x.requires_grad]
    if len(recorded) > 1:
        node = Outputs(tuple(x._current_edge() for x in recorded), op)
        for position, x in enumerate(recorded):
            x._attach((node, position))


def backward_name(op: str) -> str:
    return op.title().replace("_", "") + "Backward0"


class ZeroDerivative(Node):
    """Passes its gradient to its first input, and zeros to the others."""

    __slots__ = ("layouts",)

    def __init__(self, edges: tuple[Edge | None, ...], layouts: Sequence[Layout]) -> None:
        super().__init__(edges)
        self.layouts = layouts

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        (grad,) = grads
        assert grad is not None
        zeros = [
            grad.new_zeros(each.shape, dtype=each.dtype, device=each.device) if wanted else None
            for each, wanted in zip(self.layouts, needed[1:], strict=True)
        ]
        return [grad, *zeros]


def constant_in(value: Tensor, edges: Sequence[Edge | None], layouts: Sequence[Layout]) -> Tensor:
    """`value`, recorded as a function of the tensors at `edges` whose derivative is zero."""
    recorded = value._alias()
    recorded._attach((ZeroDerivative((value._current_edge(), *edges), layouts), 0))
    return recorded


def fit(grad: Tensor, layout: Layout) -> Tensor:
    """Undoes broadcasting and promotion, so that a gradient suits the tensor that it is of."""
    found = grad._layout
    if found is layout:
        return grad
    if found.shape != layout.shape:
        grad = grad.sum_to_size(layout.shape)
    if found.dtype.is_complex and not layout.dtype.is_complex:
        grad = grad.real
    if found.dtype is not layout.dtype or found.device is not layout.device:
        grad = grad.to(layout.device, layout.dtype)
    return grad
