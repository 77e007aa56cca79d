"""Keeps gradients right when tensors that share memory are written in place.

A view is only a window on its base, so history belongs to the base. A write through a view gives
the base a new node, `CopySlices`. Every view of that base is then out of date, and is derived
from the base anew, by `AsStridedBackward0`, when it is next used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from refflow.core.autograd.nodes import AccumulateGrad, Edge, Node
from refflow.core.tensor.dtypes import int64
from refflow.core.tensor.metadata import TensorMeta

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor

# Views whose node cannot be replaced by a plain window on the base, and why.
UNRECORDED = "was made in no_grad mode"
ONE_OF_SEVERAL = "is one of multiple views that a function returned"
CUSTOM = "was made inside a custom Function"

NOWHERE: Edge = (AccumulateGrad(None), 0)


def view_edge(view: Tensor, base: Tensor) -> Edge | None:
    """Where a view's gradient goes, given all that has been written to its base."""
    if base._edge is None:
        missed_a_write = base._was_detached and view._edge_version != view._counter.version
        return NOWHERE if view._edge and missed_a_write else view._edge
    if view._edge_version != view._counter.version:
        if view._restriction:
            raise _restricted(view, "its base has been modified inplace since")
        view._attach((AsStridedBackward0(base._edge, Window(view, base)), 0))
        view._edge_version = view._counter.version
    return view._edge or NOWHERE  # as in PyTorch, it requires a gradient since its base does


def before_write(target: Tensor) -> Tensor:
    """The tensor as the operand of a write to itself.

    The gradient of a view then goes straight to its base, as in PyTorch, past any hooks on it.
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


def rebase(target: Tensor, value: Edge | None, had_part: bool) -> None:
    """Records that `target` now holds a value whose gradient goes to `value`.

    `had_part` says that the old value was an operand, so that its gradient comes that way.
    """
    base = target if target._base is None else target._base
    if base is target and (had_part or target._edge is None):
        target._attach(value)
    else:
        base._attach((CopySlices(base._edge, value, Window(target, base)), 0))
        if base is not target and target.retains_grad:
            view_edge(target, base)  # which moves the request to the view's new node


class Window:
    """Where a view lies in its base, so that it can be found again in the base's gradient."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.view, self.base = view._meta, base._meta
        self.shift = view._offset - base._offset


class AsStridedBackward0(Node):
    """The node of any view at all, whichever ops made it."""

    __slots__ = ("window",)

    def __init__(self, base: Edge, window: Window) -> None:
        super().__init__((base,))
        self.window = window

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        (grad,), window = grads, self.window
        assert grad is not None
        return [gradient_through_memory(grad, window.base, window.view, window.shift)]


class CopySlices(Node):
    """A base that is its old self, but for a window that holds a new value."""

    __slots__ = ("window",)

    def __init__(self, old: Edge | None, value: Edge | None, window: Window) -> None:
        super().__init__((old, value))
        self.window = window

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        (grad,), window = grads, self.window
        assert grad is not None
        memory = _Memory(grad, window.base, window.view, window.shift)
        memory.add(grad, window.base, 0)
        overwritten = memory.look(window.view, window.shift)
        of_value = overwritten.clone()
        overwritten.zero_()
        return [memory.share_out(window.base, 0), of_value]


def gradient_through_memory(
    grad: Tensor, source: TensorMeta, view: TensorMeta, shift: int
) -> Tensor:
    """The gradient of `source`, from that of a `view` of its memory, `shift` bytes on."""
    memory = _Memory(grad, source, view, shift)
    memory.add(grad, view, shift)
    return memory.share_out(source, 0)


class _Memory:
    """A gradient for each place in the memory that a tensor and a view of it cover together."""

    def __init__(self, like: Tensor, source: TensorMeta, view: TensorMeta, shift: int) -> None:
        size = max(source.dtype.itemsize, view.dtype.itemsize)
        first = min(0, shift) // size * size if view.numel else 0
        end = max(source.nbytes, shift + view.nbytes if view.numel else 0)
        self.origin = -first
        self.flat = like.new_zeros(-((first - end) // source.dtype.itemsize), dtype=source.dtype)

    def look(self, meta: TensorMeta, shift: int) -> Tensor:
        return self.flat._window(meta, self.origin + shift if meta.numel else 0)

    def add(self, grad: Tensor, meta: TensorMeta, shift: int) -> None:
        if not meta.may_overlap:
            self.look(meta, shift).add_(grad)
        elif meta.numel:
            places = self._places(meta).flatten()
            self.look(meta.span, shift).index_add_(0, places, grad.flatten())

    def share_out(self, meta: TensorMeta, shift: int) -> Tensor:
        """Elements that lie in one place get equal parts of its gradient."""
        whole = self.look(meta, shift)
        if not (meta.may_overlap and meta.numel):
            return whole
        places = self._places(meta)
        counts = places.new_zeros(meta.span.numel)
        return whole / counts.index_add(0, places.flatten(), places.new_ones(meta.numel))[places]

    def _places(self, meta: TensorMeta) -> Tensor:
        """For each element, how many elements after the first it lies."""
        numbers = self.flat.new_ones(meta.span.numel, dtype=int64).cumsum(0) - 1
        return numbers.as_strided(meta.shape, meta.strides)
