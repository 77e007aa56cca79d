"""Keeps gradients correct when tensors that share memory are written in place.

A view is only a window on its base, so the autograd history belongs to the base. A write through a
view gives the base a new `CopySlices` node. Every view of that base is then out of date. When one
is next used, it gets a new `AsStridedBackward0` node, which passes its gradient to the base.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from refflow.core.autograd.nodes import AccumulateGrad, Edge, Node
from refflow.core.tensor.dtypes import int64
from refflow.core.tensor.metadata import TensorMeta

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor

# The reasons why a view's node cannot be rebuilt from its base. They appear in error messages.
UNRECORDED = "was made in no_grad mode"
ONE_OF_SEVERAL = "is one of multiple views that a function returned"
CUSTOM = "was made inside a custom Function"

NOWHERE: Edge = (AccumulateGrad(None), 0)


def view_edge(view: Tensor, base: Tensor) -> Edge | None:
    """Returns where a view's gradient goes, taking all writes to its base into account."""
    if base._edge is None:
        missed_a_write = base._was_detached and view._edge_version != view._counter.version
        return NOWHERE if view._edge and missed_a_write else view._edge
    if view._edge_version != view._counter.version:
        if view._restriction:
            raise _restricted(view, "its base has been modified inplace since")
        view._attach((AsStridedBackward0(base._edge, Window(view, base)), 0))
        view._edge_version = view._counter.version
    return view._edge or NOWHERE  # As in PyTorch, the view requires grad because its base does.


def before_write(target: Tensor) -> Tensor:
    """Returns the tensor that an in-place op should read as the old value of `target`.

    As in PyTorch, the gradient of a view then goes straight to its base and skips the view's hooks.
    """
    base = target._base
    if base is None or base._edge is None:
        return target
    source = target._alias()
    source._edge = AsStridedBackward0(base._edge, Window(target, base)), 0
    return source


def check_recordable(target: Tensor) -> None:
    """Raises unless autograd can record a write to `target`."""
    base = target._base
    if base is not None and target._restriction:
        raise _restricted(target, "is being modified inplace")
    if target.requires_grad and (target if base is None else base).is_leaf:
        what = "a leaf tensor" if base is None else "a view of a leaf tensor"
        raise RuntimeError(
            f"{what} that requires grad cannot be used in an in-place operation; "
            "write to a clone, or under no_grad()"
        )


def _restricted(view: Tensor, event: str) -> RuntimeError:
    return RuntimeError(
        f"a view of shape {tuple(view.shape)} {view._restriction} and {event}, "
        "which autograd cannot follow; clone the view first"
    )


def rebase(target: Tensor, value: Edge | None, is_operand: bool) -> None:
    """Records that `target` now holds a value whose gradient goes to the edge `value`.

    `is_operand` says that the new value was computed from the old one. The old value then receives
    its gradient through that computation.
    """
    base = target if target._base is None else target._base
    if base is target and (is_operand or target._edge is None):
        target._attach(value)
    else:
        base._attach((CopySlices(base._edge, value, Window(target, base)), 0))
        if base is not target and target.retains_grad:
            view_edge(target, base)  # This moves `retain_grad` to the view's new node.


class Window:
    """The position of a view within its base, which also locates it in the base's gradient."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.view, self.base = view._desc, base._desc
        self.shift = view._offset - base._offset


class AsStridedBackward0(Node):
    """The backward node of an arbitrary view, regardless of the ops that created it."""

    __slots__ = ("window",)

    def __init__(self, base: Edge, window: Window) -> None:
        super().__init__((base,))
        self.window = window

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        (grad,), window = grads, self.window
        assert grad is not None
        return [gradient_through_memory(grad, window.base, window.view, window.shift)]


class CopySlices(Node):
    """The backward node of a base of which one window has been overwritten with a new value."""

    __slots__ = ("window",)

    def __init__(self, old: Edge | None, value: Edge | None, window: Window) -> None:
        super().__init__((old, value))
        self.window = window

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        (grad,), window = grads, self.window
        assert grad is not None
        memory = _GradientBuffer(grad, window.base, window.view, window.shift)
        memory.add(grad, window.base, 0)
        overwritten = memory.view_of(window.view, window.shift)
        of_value = overwritten.clone()
        overwritten.zero_()
        return [memory.read(window.base, 0), of_value]


def gradient_through_memory(
    grad: Tensor, source: TensorMeta, view: TensorMeta, shift: int
) -> Tensor:
    """Computes the gradient of `source` from that of a `view` that starts `shift` bytes later."""
    memory = _GradientBuffer(grad, source, view, shift)
    memory.add(grad, view, shift)
    return memory.read(source, 0)


class _GradientBuffer:
    """A flat gradient buffer, with one entry for each memory location of a tensor and its view."""

    def __init__(self, like: Tensor, source: TensorMeta, view: TensorMeta, shift: int) -> None:
        size = max(source.dtype.itemsize, view.dtype.itemsize)
        first = min(0, shift) // size * size if view.numel else 0
        end = max(source.nbytes, shift + view.nbytes if view.numel else 0)
        self.origin = -first
        self.flat = like.new_zeros(-((first - end) // source.dtype.itemsize), dtype=source.dtype)

    def view_of(self, meta: TensorMeta, shift: int) -> Tensor:
        return self.flat._window(meta, self.origin + shift if meta.numel else 0)

    def add(self, grad: Tensor, meta: TensorMeta, shift: int) -> None:
        if not meta.may_overlap:
            self.view_of(meta, shift).add_(grad)
        elif meta.numel:
            offsets = self._offsets(meta).flatten()
            self.view_of(meta.span, shift).index_add_(0, offsets, grad.flatten())

    def read(self, meta: TensorMeta, shift: int) -> Tensor:
        """Reads a tensor's gradient. Elements that share a location split its entry equally."""
        whole = self.view_of(meta, shift)
        if not (meta.may_overlap and meta.numel):
            return whole
        offsets = self._offsets(meta)
        counts = offsets.new_zeros(meta.span.numel)
        return whole / counts.index_add(0, offsets.flatten(), offsets.new_ones(meta.numel))[offsets]

    def _offsets(self, meta: TensorMeta) -> Tensor:
        """Returns each element's offset from the first, in elements."""
        numbers = self.flat.new_ones(meta.span.numel, dtype=int64).cumsum(0) - 1
        return numbers.as_strided(meta.shape, meta.strides)
