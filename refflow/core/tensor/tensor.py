"""The `Tensor` class: conversion to Python and NumPy, autograd's interface, and copying.

Methods that compute, such as `x.exp()`, are defined in `ops/` and added to the class by `@op`.
"""

from __future__ import annotations

import builtins
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np

from refflow.core.autograd import view_history
from refflow.core.autograd.hooks import Hooks, RemovableHandle
from refflow.core.autograd.nodes import AccumulateGrad, Edge, Node
from refflow.core.dispatch import function_modes
from refflow.core.dispatch.function_modes import TENSOR_TYPES as TENSOR_TYPES
from refflow.core.dispatch.queues import EXPOSED, before_host_access, open_queues
from refflow.core.interop import arrays
from refflow.core.state import get_default_dtype, is_grad_enabled, thread
from refflow.core.tensor import dtypes, metadata, scalars
from refflow.core.tensor.base import TensorBase, constructed_by_ops, new_uninitialised, wrap as wrap
from refflow.core.tensor.storage import Array, host_storage, new_counter

if TYPE_CHECKING:
    from refflow._typed.methods import Methods
else:

    class Methods:
        __slots__ = ()


Subclass = TypeVar("Subclass", bound="Tensor")


@constructed_by_ops
class Tensor(TensorBase, Methods):
    """An n-dimensional array that can record how it was computed.

    `Tensor(2, 3)` is uninitialised, and `Tensor([1, 2])` holds those values. Both have the default
    dtype. `refflow.empty` and `refflow.tensor` do the same more clearly.
    """

    __array_priority__ = 1000  # This makes `array * tensor` call the tensor's operator.
    __hash__ = object.__hash__
    # The exporter must learn of these calls, because their results are never symbolic.
    stride = function_modes.exportable(TensorBase.stride)
    storage_offset = function_modes.exportable(TensorBase.storage_offset)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        handler = getattr(cls.__torch_function__, "__func__", cls.__torch_function__)
        is_default = handler is vars(Tensor)["__torch_function__"].__func__
        # refflow's own subclasses, such as `Parameter`, behave as plain tensors by default.
        if is_default and cls.__module__.startswith("refflow."):
            handler = function_modes.disabled
            type.__setattr__(cls, "__torch_function__", classmethod(handler))
        if handler is function_modes.disabled:
            TENSOR_TYPES.add(cls)

    def __new__(cls, *data: Any, device: Any = None, **named: Any) -> Self:
        model = from_array(np.empty(0, get_default_dtype().numpy)).to(device)
        source = data[0] if data and isinstance(data[0], Tensor) else model
        with function_modes.DisableTorchFunctionSubclass():
            made = source.new(*data, **named)
        self = (made if source is model else source)._alias_as(cls)
        self._edge = made._edge
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs an op on a subclass, and converts the results to that subclass."""
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        return _to_subclass(function_modes.disabled(cls, func, types, args, kwargs), cls)

    def _become(self, other: Tensor) -> None:
        """Takes the memory and the version counter of `other`, but not its autograd history."""
        self._set_memory(other._storage, other._offset, other._desc, other._counter)

    def _alias_as(self, cls: type[Subclass]) -> Subclass:
        """Returns a `cls` instance that shares this tensor's memory but not its history."""
        alias = new_uninitialised(cls)
        alias._become(self)
        return alias

    def _shallow_copy_to(self, other: Tensor) -> None:
        """Points `other` at this tensor's memory, as `other.data = self` does."""
        other._storage, other._offset, other._desc = self._storage, self._offset, self._desc

    def _forget_base(self) -> None:
        self._edge, self._base = self._current_edge(), None

    def _snapshot(self) -> Tensor:
        """Returns a copy with the same strides and the same edge in the autograd graph."""
        meta, source = self._desc, self._alias()
        source._desc = meta.span.replace(conj=False, neg=False)
        copied = source.clone()
        copied._desc = meta
        copied._attach(self._current_edge())
        return copied

    # Access to the values

    def data_ptr(self) -> builtins.int:
        """Returns the address of the first element, or 0 for an empty or `meta` tensor.

        If a `cpu` tensor's storage is on the GPU, it is first moved to the host.
        """
        if self.is_meta or not self.numel():
            return 0
        before_host_access(self._storage)
        self._storage.mark = EXPOSED
        remote = self._storage.remote
        return self._offset + (
            remote.address if self.is_cuda and remote else self._storage.to_host()
        )

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return iter(self.unbind(0))

    def item(self) -> Any:
        """Returns the only element as a Python number."""
        meta, storage = self._desc, self._storage
        if meta.numel != 1:
            raise RuntimeError(f"item(): a tensor with {self.numel()} elements is not one number")
        is_plain = storage.address and not meta.neg and not open_queues
        if is_plain and (read := scalars.READERS.get(meta.dtype)):
            return read(storage.bytes, self._offset)[0]
        if self.is_meta:
            raise RuntimeError("item(): a tensor on the meta device has no values")
        return self._numbers().item()

    def tolist(self) -> Any:
        return self._numbers().tolist()

    def _numbers(self) -> Array:
        if self.dtype is dtypes.float4_e2m1fn_x2:
            raise arrays.packed_error()
        return arrays.read(self, dtypes.accumulator(self.dtype))

    def numpy(self, *, force: builtins.bool = False) -> Array:
        """Returns an array that shares this tensor's memory.

        With `force`, the tensor is first detached, and it is copied if its memory cannot be shared.
        """
        if force:
            return self.detach().cpu().resolve_conj().resolve_neg().numpy()
        meta = self._desc
        if not self.is_cpu:
            raise TypeError(f"numpy(): the tensor is on {self.device}; call cpu() first")
        if self.requires_grad and is_grad_enabled():
            raise RuntimeError("numpy(): the tensor requires grad; call detach() first")
        if meta.conj or meta.neg:
            bit = "conj" if meta.conj else "neg"
            raise RuntimeError(
                f"numpy(): the tensor's {bit} bit is set; call resolve_{bit}() first"
            )
        if not meta.dtype.in_numpy:
            raise TypeError(f"numpy(): NumPy has no {meta.dtype.name}; cast the tensor first")
        return arrays.laid_over(self._storage.lend(), self._offset, meta)

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_wrap__(self, array: Array, *context: Any) -> Tensor:
        """Makes `np.exp(tensor)` a tensor."""
        return from_array(array)

    def __dlpack__(self, **request: Any) -> Any:
        """Returns a capsule for another library's `from_dlpack`. See `dlpack.export`."""
        from refflow.core.interop.dlpack import export

        return export(self, **request)

    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]:
        from refflow.core.interop.dlpack import device_of

        return device_of(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Lets CuPy and Numba share a `cuda` tensor's memory. Other tensors lack this attribute."""
        from refflow.core.interop.dlpack import cuda_array_interface

        return cuda_array_interface(self)

    def record_stream(self, stream: Any) -> None:
        """Records that `stream` uses this tensor, so that its memory is not reused too early."""
        from refflow.core.interop.dlpack import gpu_side

        if not self.is_cuda:
            raise NotImplementedError(f"record_stream(): the tensor is on {self.device}, not a GPU")
        gpu_side().note_use(self, stream.device.index, stream.cuda_stream)

    def __delitem__(self, key: Any) -> None:
        raise TypeError("the elements of a tensor cannot be deleted")

    def __bool__(self) -> builtins.bool:
        if self._desc.numel != 1:
            raise RuntimeError(f"the truth of a tensor with {self.numel()} values is ambiguous")
        return bool(self.item())

    def _scalar(self) -> Any:
        if self._desc.numel != 1:
            raise ValueError(f"a Python number needs a tensor of one element, not {self.numel()}")
        return self.item()

    def __int__(self) -> builtins.int:
        return int(self._scalar())

    def __float__(self) -> builtins.float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> builtins.int:
        if self.dtype.is_inexact or self._desc.numel != 1:
            raise TypeError("only an integer tensor with one element can be an index")
        return int(self.item())

    def __contains__(self, element: Any) -> builtins.bool:
        if not isinstance(element, Tensor | int | float | complex):
            raise RuntimeError(f"a tensor contains numbers, not {type(element).__name__}")
        return bool(self.eq(element).any())

    def __repr__(self) -> str:
        from refflow.core.tensor.printing import show

        with function_modes.DisableTorchFunctionSubclass():
            return show(self)

    def __format__(self, specification: str) -> str:
        if self.ndim or self.is_meta:
            return object.__format__(self, specification)
        return format(self.item(), specification)

    # Autograd

    def _refresh_edge(self) -> Edge | None:
        assert self._base is not None
        return view_history.view_edge(self, self._base)

    def _attach(self, edge: Edge | None) -> None:
        """Gives this tensor a new edge in the graph, and moves any `retain_grad` request to it."""
        if self._edge and self.retains_grad:
            node, output = self._edge
            reference = node.own_hooks().retained.pop(output)
            if edge:
                edge[0].own_hooks().retained[edge[1]] = reference
        self._edge = edge

    def _set_requires_grad(self, wanted: builtins.bool) -> None:
        if not isinstance(wanted, bool):
            raise RuntimeError(f"requires_grad must be a bool, not {wanted!r}")
        if not self.is_leaf:
            raise RuntimeError("requires_grad can only be set on a leaf; use detach() to get one")
        if wanted and not self.dtype.is_inexact:
            raise RuntimeError(
                f"only floating point and complex tensors can require grad, not {self.dtype.name}"
            )
        if wanted and self._counter.is_inference and not thread.inference:
            raise RuntimeError("an inference tensor cannot require grad; clone it first")
        if wanted:
            self._accumulator = self._accumulator or AccumulateGrad(self)
            self._attach((self._accumulator, 0))
        else:
            self._edge = None

    def is_inference(self) -> builtins.bool:
        return self._counter.is_inference

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Self:
        if self.is_leaf or not requires_grad:
            self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        edge = self._current_edge()
        return None if edge is None or type(edge[0]) is AccumulateGrad else edge[0]

    @property
    def is_leaf(self) -> builtins.bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated, for a leaf or after `retain_grad`."""
        if self._grad is None and not self.is_leaf and not self.retains_grad:
            warnings.warn("only a leaf keeps its grad; call retain_grad() first", stacklevel=2)
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            if not isinstance(grad, Tensor):
                raise TypeError(f"grad must be a tensor or None, not {type(grad).__name__}")
            if grad is self:
                raise RuntimeError("a tensor cannot be its own grad")
            for name in ("shape", "dtype", "device"):
                if getattr(grad, name) != getattr(self, name):
                    found, wanted = getattr(grad, name), getattr(self, name)
                    raise RuntimeError(f"grad has {name} {found}, but its tensor has {wanted}")
        self._grad = grad

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _clear_grad(self, set_to_none: builtins.bool) -> None:
        if set_to_none:
            self._grad = None
        elif self._grad is not None:
            self._grad = (self._grad.detach() if self._grad.requires_grad else self._grad).zero_()

    @property
    def data(self) -> Tensor:
        """An alias of this tensor outside the graph. Autograd does not notice writes to it."""
        alias = self._alias().detach() if thread.primitive_modes else self._alias()
        alias._counter = new_counter()
        alias._counter.is_inference = self._counter.is_inference
        return alias

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"data must be a tensor, not {type(other).__name__}")
        if self.requires_grad and not other.dtype.is_inexact:
            raise RuntimeError(f"a tensor that requires grad cannot hold {other.dtype} data")
        edge = self._current_edge()
        if other._storage is not self._storage:
            self._base = None
        other._shallow_copy_to(self)
        self._attach(edge)

    def detach_(self) -> Self:
        if self._base is not None:
            raise RuntimeError("detach_(): a view cannot be detached in place; use detach()")
        if self._edge:
            self._was_detached = True
        self._attach(None)
        return self

    def _recorded_edge(self, caller: str) -> Edge:
        if not (edge := self._current_edge()):
            raise RuntimeError(f"{caller}(): the tensor does not require grad")
        return edge

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
        inputs: Any = None,
    ) -> None:
        """Adds this tensor's gradient with respect to each leaf to that leaf's `.grad`."""
        engine = sys.modules["refflow.autograd"]  # That package imports this file.
        engine.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """Calls `hook(grad)` once this tensor's gradient is known.

        The hook may return a tensor to replace the gradient.
        """
        node, output = self._recorded_edge("register_hook")
        return node.own_hooks().on_output.setdefault(output, Hooks()).add(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        """Calls `hook(leaf)` once the leaf's `.grad` has been updated."""
        node, _ = self._recorded_edge("register_post_accumulate_grad_hook")
        if not isinstance(node, AccumulateGrad):
            raise RuntimeError("register_post_accumulate_grad_hook(): the tensor is not a leaf")
        return node.accumulated.add(hook)

    def retain_grad(self) -> None:
        """Lets a tensor that is not a leaf keep its `.grad`."""
        node, output = self._recorded_edge("retain_grad")
        if not self.is_leaf:
            node.own_hooks().retained[output] = weakref.ref(self)

    @property
    def retains_grad(self) -> builtins.bool:
        hooks = self._edge and self._edge[0].hooks
        reference = hooks and self._edge and hooks.retained.get(self._edge[1])
        return bool(reference and reference() is self)

    # Copying

    def as_subclass(self, cls: type[Subclass]) -> Subclass:
        """Returns a view of this tensor that is an instance of `cls`."""
        with function_modes.DisableTorchFunctionSubclass():
            view = Tensor.view(self, self._desc.shape)
        view._desc, view.__class__ = self._desc, cls
        return cast(Subclass, view)

    @staticmethod
    def _make_subclass(
        cls: type[Subclass], data: Tensor, require_grad: builtins.bool = False
    ) -> Subclass:
        """Returns a leaf of class `cls` that shares the memory of `data`."""
        return data._alias_as(cls).requires_grad_(require_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        from refflow.core.tensor.pickling import reduce

        return reduce(self)

    def __deepcopy__(self, memo: dict[builtins.int, Any]) -> Tensor:
        from refflow.core.tensor.pickling import deep_copy

        return deep_copy(self, memo)


TENSOR_TYPES.add(Tensor)


def _to_subclass(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result if isinstance(result, cls) else result.as_subclass(cls)
    if isinstance(result, tuple | list):
        return getattr(result, "_make", type(result))([_to_subclass(each, cls) for each in result])
    return result


def from_array(values: Array) -> Tensor:
    """Returns a contiguous `cpu` tensor with a copy of the array's values."""
    meta = metadata.dense(values.shape, dtypes.of_numpy(values.dtype))
    tensor = wrap(host_storage(meta.nbytes), 0, meta)
    arrays.memory_of(tensor)[...] = values
    return tensor
