"""The class of global tensors.

Its memory, history and `.grad` are those of this rank's piece. To a program it has the whole shape.
Where ops are not overridden, as in the backward pass, it is that piece and nothing more.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn, Self

from refflow import sbp as sbps
from refflow.core.copying import attributes_of
from refflow.core.function_modes import DisableTorchFunctionSubclass
from refflow.core.hooks import RemovableHandle
from refflow.core.layout import Layout
from refflow.core.modes import thread
from refflow.core.storage import Storage
from refflow.core.tensor import Subclass, Tensor
from refflow.core.tensor_base import TensorBase, blank, wrap
from refflow.distributed.sharding import placements
from refflow.distributed.sharding.handlers import handle
from refflow.distributed.sharding.moving import catch_up, move, write_back
from refflow.distributed.sharding.spreads import Mesh, Origin, Piece, Spread

_NO_MEMORY = Storage(0)

on_pieces = DisableTorchFunctionSubclass


@contextmanager
def on_wholes() -> Iterator[None]:
    """For a program's own code that the backward pass calls."""
    outer, thread.overrides = thread.overrides, True
    try:
        yield
    finally:
        thread.overrides = outer


def _of_whole_layout(name: str) -> Any:
    """A member of `TensorBase`."""
    member = vars(TensorBase)[name]

    def find(self: GlobalTensor) -> Any:
        return member.__get__(
            wrap(_NO_MEMORY, 0, self._spread.layout) if thread.overrides else self
        )

    return property(find, doc=member.__doc__)


def _of_whole_values(name: str) -> Any:
    """A method that hands values to Python. All ranks must call it, and all get them."""

    def call(self: GlobalTensor, *args: Any, **kwargs: Any) -> Any:
        x = self._everywhere() if thread.overrides else self
        with on_pieces():
            return getattr(Tensor, name)(x, *args, **kwargs)

    return call


class GlobalTensor(Tensor):
    is_global, is_local = True, False
    _overrides_data = _overrides_training = True
    _spread: Spread
    _origin: Origin | None = None

    shape, ndim, nbytes = map(_of_whole_layout, ["shape", "ndim", "nbytes"])
    size, stride, is_contiguous = map(_of_whole_layout, ["size", "stride", "is_contiguous"])
    dim, numel, __len__ = map(_of_whole_layout, ["dim", "numel", "__len__"])
    is_conj, is_neg = map(_of_whole_layout, ["is_conj", "is_neg"])
    ndimension, nelement = dim, numel

    item, tolist, _numbers = map(_of_whole_values, ["item", "tolist", "_numbers"])
    __bool__, __index__, _scalar = map(_of_whole_values, ["__bool__", "__index__", "_scalar"])
    __dlpack__ = _of_whole_values("__dlpack__")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handle(func, args, kwargs or {})

    @property
    def placement(self) -> placements.placement:
        return placements.placement_of(self._spread.mesh, self.device)

    @property
    def sbp(self) -> tuple[sbps.sbp, ...]:
        return placements.sbp_of(self._spread.ways)

    @property
    def _piece(self) -> Piece:
        return Piece(self, self._spread, self._origin)

    def _catch_up(self) -> None:
        """Comes before each use of its values or its history. All ranks must call it."""
        if self._origin:
            with on_pieces():
                catch_up(self._piece)

    def _write_back(self) -> None:
        """Follows a write to its piece that no op has made."""
        with on_pieces():
            write_back(self._piece)

    def _everywhere(self) -> Tensor:
        """All its values, as a local tensor without history."""
        self._catch_up()
        with on_pieces():
            whole = Spread.whole(Mesh.world(), self._spread.layout)
            return move(self.detach(), self._spread, whole)

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the whole, on the host, whether or not the tensor requires grad."""
        if not thread.overrides:
            return super().numpy(force=force)
        return self._everywhere().numpy(force=True).copy()

    def to_local(self, *, copy: bool = False) -> Tensor:
        """This rank's piece, on the same memory. Outside the placement it is empty.

        Of a view that cuts across the split it is a copy, and all ranks must ask for it.
        """
        self._catch_up()
        with on_pieces():
            return self.clone() if copy or self._origin else _alias(self)

    def __repr__(self) -> str:
        """It shows this rank's piece, so that one rank alone may print it."""
        whole = f"shape={tuple(self._spread.layout.shape)}, {self.placement}, sbp={self.sbp}"
        piece = "the piece as it was when last used" if self._origin else "the piece"
        return f"global tensor of {whole}, with {piece}\n{Tensor.__repr__(self._alias())}"

    # Memory and copies

    def _pass_on(self, heir: Tensor) -> None:
        dress(heir, self._spread)._origin = self._origin

    def _alias_as(self, cls: type[Subclass]) -> Subclass:
        alias = super()._alias_as(cls)
        self._pass_on(alias)
        return alias

    def _shallow_copy_to(self, other: Tensor) -> None:
        super()._shallow_copy_to(other)
        self._pass_on(other)

    @property
    def data(self) -> Tensor:
        alias = super().data
        self._pass_on(alias) if thread.overrides else None
        return alias

    @data.setter
    def data(self, other: Tensor) -> None:
        if isinstance(other, Tensor) and other.is_local and thread.overrides:
            raise RuntimeError("a global tensor's data cannot be a local one; call to_global first")
        vars(Tensor)["data"].__set__(self, other)

    def detach_(self) -> Self:
        """Also of a view, since `to_global` gives one."""
        self._base = None
        return super().detach_()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "only a leaf of the graph can be deep-copied; use detach() or clone()"
            )
        self._catch_up()
        copied = memo[id(self)] = blank(type(self))
        copied._become(copy.deepcopy(self._alias(), memo))
        own = {name: x for name, x in attributes_of(self).items() if name not in _OURS}
        vars(copied).update(copy.deepcopy(own, memo), _spread=self._spread)
        copied._grad = copy.deepcopy(self._grad, memo)
        return copied.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(
            "a global tensor lies on several ranks. Let all call refflow.save(..., "
            "global_dst_rank=0), or pickle its to_local()"
        )

    # Gradients, which lie as their tensor does but are never partial

    @property
    def _grad(self) -> Tensor | None:
        return vars(self).get("_grad")

    @_grad.setter
    def _grad(self, grad: Tensor | None) -> None:
        if grad is not None and grad.is_local:  # a piece, from the backward pass
            with on_pieces():
                grad = grad.to_dense()
                spread = self._spread.summed._replace(layout=_dense(self._spread.layout, grad))
                grad = dress(grad, spread)
        elif isinstance(grad, GlobalTensor) and thread.overrides:
            grad = grad.to_global(self.placement, placements.sbp_of(self._spread.summed.ways))
        vars(self)["_grad"] = grad

    @property
    def grad(self) -> Tensor | None:
        return super().grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if isinstance(grad, Tensor) and grad.is_local and thread.overrides:
            raise RuntimeError("a global tensor's grad cannot be a local one; call to_global first")
        vars(Tensor)["grad"].__set__(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        spread = self._spread

        def on_piece(piece: Tensor) -> Tensor | None:
            with on_wholes():
                other = hook(gradient_from(piece, spread))
            return piece_of_gradient(other, spread) if isinstance(other, Tensor) else other

        return super().register_hook(on_piece)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        return super().register_post_accumulate_grad_hook(on_wholes()(hook))


_OURS = "_spread", "_origin"


def _dense(whole: Layout, piece: Tensor) -> Layout:
    """The layout of a new tensor like `whole`, of which this is a piece."""
    return Spread.whole(Mesh.world(), whole).piece_layout().but(dtype=piece.dtype)


def _alias(x: Tensor) -> Tensor:
    """Another object for a piece, with its history."""
    view = x.view(x.shape)
    view._layout = x._layout
    return view


@cache
def _global_kind(kind: type[Tensor]) -> type[GlobalTensor]:
    if issubclass(kind, GlobalTensor):
        return kind
    return GlobalTensor if kind is Tensor else type(kind.__name__, (GlobalTensor, kind), {})


def dress(x: Tensor, spread: Spread) -> Any:
    """Makes this very object, which nobody holds as a local tensor, a piece of a global one."""
    kind: Any = type(x)
    x.__class__ = _global_kind(kind)
    vars(x)["_spread"] = spread
    return x


def global_from(piece: Piece, *taken: Tensor) -> GlobalTensor:
    """The piece's tensor is used as it is, unless it is already somebody's."""
    x = piece.local
    with on_pieces():
        x = _alias(x) if x.is_global or any(x is each for each in taken) else x
    made: GlobalTensor = dress(x, piece.spread)
    if piece.origin:
        made._origin = piece.origin
    return made


def piece_of(x: Tensor, mesh: Mesh) -> Piece:
    """A local tensor is taken to be the same on all ranks of the mesh."""
    if isinstance(x, GlobalTensor):
        x._catch_up()
        return x._piece
    return Piece(x if mesh.is_here else x.reshape(-1)[:0], Spread.whole(mesh, x._layout))


def piece_of_gradient(grad: Tensor, of: Spread) -> Tensor:
    """A program's gradient for a tensor with this spread, as the backward pass takes it."""
    with on_pieces():
        local, spread, _ = piece_of(grad, of.mesh)
        if spread.layout.shape != of.layout.shape:
            shapes = spread.layout.shape, of.layout.shape
            raise RuntimeError("a gradient has shape {}, but its tensor has {}".format(*shapes))
        moved = move(local, spread, of.dual._replace(layout=spread.layout))
        return _alias(moved) if moved.is_global else moved


def gradient_from(piece: Tensor, of: Spread) -> GlobalTensor:
    """The reverse of `piece_of_gradient`."""
    with on_pieces():
        own = piece.to_dense()
        of = of._replace(layout=_dense(of.layout, own))
        return global_from(Piece(move(own, of.dual, of.summed), of.summed), piece)
