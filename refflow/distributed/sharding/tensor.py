"""The class of global tensors.

The storage, autograd history and `.grad` of a global tensor are those of this rank's shard, but it
shows a program the logical shape. While `__torch_function__` is disabled, as it is during the
backward pass, it behaves as the local shard in every respect.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn, Self

from refflow import sbp as sbps
from refflow.core.autograd.hooks import RemovableHandle
from refflow.core.dispatch.function_modes import DisableTorchFunctionSubclass
from refflow.core.state import thread
from refflow.core.tensor.base import TensorBase, new_uninitialised, wrap
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.pickling import attributes_of
from refflow.core.tensor.storage import Storage
from refflow.core.tensor.tensor import Subclass, Tensor
from refflow.distributed.sharding import placements
from refflow.distributed.sharding.gathered_views import refresh_view, write_back
from refflow.distributed.sharding.handlers import handle
from refflow.distributed.sharding.redistribution import redistribute
from refflow.distributed.sharding.spec import Mesh, Origin, Shard, ShardingSpec
from refflow.ops.shape.views import _reshape

_NO_MEMORY = Storage(0)
_GRAD_SLOT = vars(TensorBase)["_grad"]

as_local_shards = DisableTorchFunctionSubclass
"""In this block, a global tensor behaves as a plain tensor that holds its local shard."""


@contextmanager
def as_global_tensors() -> Iterator[None]:
    """Undoes `as_local_shards`, for hooks and other user code that the backward pass calls."""
    outer, thread.overrides = thread.overrides, True
    try:
        yield
    finally:
        thread.overrides = outer


def _from_global_meta(name: str) -> Any:
    """Wraps a member of `TensorBase`, so that it describes the logical tensor."""
    member = vars(TensorBase)[name]

    def find(self: GlobalTensor) -> Any:
        return member.__get__(wrap(_NO_MEMORY, 0, self._spec.meta) if thread.overrides else self)

    return property(find, doc=member.__doc__)


def _from_full_tensor(name: str) -> Any:
    """Wraps a method that returns values to Python. All ranks must call it, and all get them."""

    def call(self: GlobalTensor, *args: Any, **kwargs: Any) -> Any:
        x = self._full_tensor() if thread.overrides else self
        with as_local_shards():
            return getattr(Tensor, name)(x, *args, **kwargs)

    return call


class GlobalTensor(Tensor):
    is_global, is_local = True, False
    _overrides_data = _overrides_training = True
    _spec: ShardingSpec
    _origin: Origin | None = None

    shape, ndim, nbytes = map(_from_global_meta, ["shape", "ndim", "nbytes"])
    size, stride, is_contiguous = map(_from_global_meta, ["size", "stride", "is_contiguous"])
    dim, numel, __len__ = map(_from_global_meta, ["dim", "numel", "__len__"])
    is_conj, is_neg = map(_from_global_meta, ["is_conj", "is_neg"])
    ndimension, nelement = dim, numel

    item, tolist, _numbers = map(_from_full_tensor, ["item", "tolist", "_numbers"])
    __bool__, __index__, _scalar = map(_from_full_tensor, ["__bool__", "__index__", "_scalar"])
    __dlpack__ = _from_full_tensor("__dlpack__")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handle(func, args, kwargs or {})

    @property
    def placement(self) -> placements.placement:
        return placements.placement_of(self._spec.mesh, self.device)

    @property
    def sbp(self) -> tuple[sbps.sbp, ...]:
        return placements.public_sbp(self._spec.nd_sbp)

    @property
    def _shard(self) -> Shard:
        return Shard(self, self._spec, self._origin)

    def _refresh(self) -> None:
        """Brings a gathered view up to date before it is used. All ranks must call it."""
        if self._origin:
            with as_local_shards():
                refresh_view(self._shard)

    def _write_back(self) -> None:
        """Must be called after a write to the local shard that did not go through an op."""
        with as_local_shards():
            write_back(self._shard)

    def _full_tensor(self) -> Tensor:
        """Gathers the logical tensor on every rank, as a local tensor without history."""
        self._refresh()
        with as_local_shards():
            full = ShardingSpec.broadcast(Mesh.world(), self._spec.meta)
            return redistribute(self.detach(), self._spec, full)

    def numpy(self, *, force: bool = False) -> Any:
        """Returns a copy of the logical tensor on the host, even if it requires grad."""
        if not thread.overrides:
            return super().numpy(force=force)
        return self._full_tensor().numpy(force=True).copy()

    def to_local(self, *, copy: bool = False) -> Tensor:
        """Returns this rank's shard, which shares its memory. Outside the placement it is empty.

        For a view that cuts across the split, the result is a copy and all ranks must make the
        call.
        """
        self._refresh()
        with as_local_shards():
            return self.clone() if copy or self._origin else _alias(self)

    def __repr__(self) -> str:
        """Shows only the local shard, so that a single rank can print it without communication."""
        logical = f"shape={tuple(self._spec.meta.shape)}, {self.placement}, sbp={self.sbp}"
        shard = "the local shard as it was when last used" if self._origin else "the local shard"
        return f"global tensor of {logical}, with {shard}\n{Tensor.__repr__(self._alias())}"

    # Memory and copies

    def _share_spec(self, other: Tensor) -> None:
        make_global(other, self._spec)._origin = self._origin

    def _alias_as(self, cls: type[Subclass]) -> Subclass:
        alias = super()._alias_as(cls)
        self._share_spec(alias)
        return alias

    def _shallow_copy_to(self, other: Tensor) -> None:
        super()._shallow_copy_to(other)
        self._share_spec(other)

    @property
    def data(self) -> Tensor:
        alias = super().data
        if thread.overrides:
            self._share_spec(alias)
        return alias

    @data.setter
    def data(self, other: Tensor) -> None:
        if isinstance(other, Tensor) and other.is_local and thread.overrides:
            raise RuntimeError(
                "the data of a global tensor cannot be local; call to_global() first"
            )
        vars(Tensor)["data"].__set__(self, other)

    def detach_(self) -> Self:
        """Also works on a view, because `to_global` returns one."""
        self._base = None
        return super().detach_()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "only a leaf of the graph can be deep-copied; use detach() or clone()"
            )
        self._refresh()
        copied = memo[id(self)] = new_uninitialised(type(self))
        copied._become(copy.deepcopy(self._alias(), memo))
        attributes = {k: x for k, x in attributes_of(self).items() if k not in ("_spec", "_origin")}
        vars(copied).update(copy.deepcopy(attributes, memo), _spec=self._spec)
        copied._grad = copy.deepcopy(self._grad, memo)
        return copied.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(
            "a global tensor cannot be pickled, because it is distributed over several ranks. Call "
            "refflow.save(..., global_dst_rank=0) on every rank, or pickle its to_local()"
        )

    # A gradient is sharded like its tensor, except that it is never a partial sum.

    @property
    def _grad(self) -> Tensor | None:
        grad: Tensor | None = _GRAD_SLOT.__get__(self)
        return grad

    @_grad.setter
    def _grad(self, grad: Tensor | None) -> None:
        if grad is not None and grad.is_local:  # The backward pass assigns local shards.
            with as_local_shards():
                grad = grad.to_dense()
                spec = self._spec.without_partial._replace(meta=_dense(self._spec.meta, grad))
                grad = make_global(grad, spec)
        elif isinstance(grad, GlobalTensor) and thread.overrides:
            sbp = placements.public_sbp(self._spec.without_partial.nd_sbp)
            grad = grad.to_global(self.placement, sbp)
        _GRAD_SLOT.__set__(self, grad)

    @property
    def grad(self) -> Tensor | None:
        return super().grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if isinstance(grad, Tensor) and grad.is_local and thread.overrides:
            raise RuntimeError(
                "the grad of a global tensor cannot be local; call to_global() first"
            )
        vars(Tensor)["grad"].__set__(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        spec = self._spec

        def local_hook(shard: Tensor) -> Tensor | None:
            with as_global_tensors():
                other = hook(to_global_gradient(shard, spec))
            return to_local_gradient(other, spec) if isinstance(other, Tensor) else other

        return super().register_hook(local_hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        return super().register_post_accumulate_grad_hook(as_global_tensors()(hook))


def _dense(full: TensorMeta, shard: Tensor) -> TensorMeta:
    """Returns the logical layout of a new tensor that is like `full` and has this shard."""
    return ShardingSpec.broadcast(Mesh.world(), full).local_meta().replace(dtype=shard.dtype)


def _alias(x: Tensor) -> Tensor:
    """Returns another tensor object for the same shard, with its autograd history."""
    return _reshape(x, shape=x._desc.shape, strides=x._desc.strides)


@cache
def _global_class(cls: type[Tensor]) -> type[GlobalTensor]:
    """Returns the class that is both global and a `cls`, such as that of a global `Parameter`."""
    if issubclass(cls, GlobalTensor):
        return cls
    return GlobalTensor if cls is Tensor else type(cls.__name__, (GlobalTensor, cls), {})


def make_global(x: Tensor, spec: ShardingSpec) -> Any:
    """Turns this very object into a global tensor. Nobody may still use it as a local one."""
    cls: Any = type(x)
    x.__class__ = _global_class(cls)
    vars(x)["_spec"] = spec
    return x


def from_shard(shard: Shard, *in_use: Tensor) -> GlobalTensor:
    """Makes a global tensor of a shard.

    The local tensor itself is converted, unless it is global already or one of `in_use`. In those
    cases an alias of it is.
    """
    x = shard.local
    with as_local_shards():
        x = _alias(x) if x.is_global or any(x is each for each in in_use) else x
    made: GlobalTensor = make_global(x, shard.spec)
    if shard.origin:
        made._origin = shard.origin
    return made


def shard_of(x: Tensor, mesh: Mesh) -> Shard:
    """Returns the shard of any tensor. A local one is assumed to be equal on all ranks."""
    if isinstance(x, GlobalTensor):
        x._refresh()
        return x._shard
    local = x if mesh.has_this_rank else x.reshape(-1)[:0]
    return Shard(local, ShardingSpec.broadcast(mesh, x._desc))


def to_local_gradient(grad: Tensor, tensor_spec: ShardingSpec) -> Tensor:
    """Converts a gradient from the program into the local shard that the backward pass expects."""
    with as_local_shards():
        local, spec, _ = shard_of(grad, tensor_spec.mesh)
        if spec.meta.shape != tensor_spec.meta.shape:
            shapes = spec.meta.shape, tensor_spec.meta.shape
            raise RuntimeError("a gradient has shape {}, but its tensor has {}".format(*shapes))
        moved = redistribute(local, spec, tensor_spec.grad_spec._replace(meta=spec.meta))
        return _alias(moved) if moved.is_global else moved


def to_global_gradient(shard: Tensor, tensor_spec: ShardingSpec) -> GlobalTensor:
    """Converts a local shard from the backward pass into the gradient that the program sees."""
    with as_local_shards():
        local = shard.to_dense()
        tensor_spec = tensor_spec._replace(meta=_dense(tensor_spec.meta, local))
        target = tensor_spec.without_partial
        return from_shard(Shard(redistribute(local, tensor_spec.grad_spec, target), target), shard)
