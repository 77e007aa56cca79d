"""The tensors that a node of the graph keeps for its backward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

from refflow.core.autograd.nodes import AccumulateGrad, Node
from refflow.core.dispatch.queues import CONSTANT
from refflow.core.state import current_thread, thread
from refflow.core.tensor import dtypes
from refflow.core.tensor.base import alias_of, edge_of

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor


class Saved:
    """A tensor that a node has saved. Unpacking it raises if it was modified in the meantime."""

    __slots__ = ("output", "tensor", "version")
    output: int | None  # Its index among the node's outputs, if it is one of them.
    tensor: Tensor
    version: int

    def unpack(self, node: Node) -> Tensor:
        tensor = self.tensor
        if tensor._counter.version != self.version:
            raise RuntimeError(
                f"{node.name()} needs a {tensor.dtype.name} tensor of shape {tuple(tensor.shape)} "
                "that has been modified by an inplace operation: it is at version "
                f"{tensor._counter.version}; expected version {self.version}"
            )
        if self.output is not None and current_thread().grad_enabled and tensor.dtype.is_inexact:
            tensor = alias_of(tensor)
            tensor._edge = node, self.output
        return tensor


def save_unpacked(tensor: Tensor, output: int | None = None, as_it_is: bool = False) -> Saved:
    """Saves a tensor without calling a pack hook.

    `as_it_is` saves the tensor object itself instead of an alias, as a custom `Function` expects.
    """
    saved = Saved.__new__(Saved)
    saved.output, saved.version = output, tensor._counter.version
    edge = edge_of(tensor) if output is None else None
    if as_it_is or (edge is not None and type(edge[0]) is AccumulateGrad):
        saved.tensor = tensor
    # Save an alias, since a tensor that refers back to the node would form a reference cycle.
    else:
        saved.tensor = alias_of(tensor)
        saved.tensor._edge = edge
    return saved


def save(tensor: Tensor, output: int | None = None, as_it_is: bool = False) -> Saved:
    """Saves a tensor through the thread's pack hook, if any. Wrapped Python numbers bypass it."""
    if tensor._counter.is_inference and tensor._storage.mark is not CONSTANT:
        raise RuntimeError("inference tensors cannot be saved for backward; clone this one first")
    if current_thread().packers and (tensor._desc.ndim or tensor._storage.mark is not CONSTANT):
        return Packed(tensor, output)
    return save_unpacked(tensor, output, as_it_is)


class Packed(Saved):
    """The result of a user's pack hook, together with the hook that unpacks it."""

    __slots__ = ("edge", "is_mask", "packed", "restore")

    def __init__(self, tensor: Tensor, output: int | None) -> None:
        self.output = output
        self.edge = None if output is not None else edge_of(tensor)
        outer = thread.packers, thread.grad_enabled
        pack, self.restore = thread.packers[-1]
        self.is_mask, version = tensor.dtype is dtypes.bool, tensor._counter.version
        try:  # The hook gets an output without its history, to avoid a reference cycle.
            thread.packers, thread.grad_enabled = (), False
            self.packed = pack(tensor if output is None else alias_of(tensor))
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
        if not is_result and edge_of(tensor) == self.edge:
            return tensor
        tensor = alias_of(tensor)
        tensor._attach((node, self.output or 0) if is_result else self.edge)
        return tensor
