"""Pickles an object under PyTorch's names, and collects its storages separately.

If a class has different attributes in PyTorch, its method `_torch_attributes` returns those that
PyTorch needs, and its `__setstate__` accepts them.
"""

from __future__ import annotations

import copyreg
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from refflow.core.dispatch.op import FUNCTION_TYPES
from refflow.core.random import Generator
from refflow.core.tensor import Tensor, devices, dtypes, pickling
from refflow.core.tensor.metadata import Size, layout, memory_format
from refflow.core.tensor.storage import Storage
from refflow.nn.modules.module import Module
from refflow.nn.modules.state import _in_place_only
from refflow.nn.parameter import Parameter
from refflow.nn.utils import parametrizations, parametrize
from refflow.ops.creation.storages import TypedStorage, UntypedStorage
from refflow.ops.sparse.tensor import SparseTensor
from refflow.serialization import names
from refflow.serialization.vocabulary import STORAGE_NAMES

Gather = Callable[[Tensor], Tensor] | None
"""Returns the local tensor to save in place of a global one."""


class _Name:
    """A reference to an object in PyTorch. It is written by name and never imported."""

    def __init__(self, path: str) -> None:
        self.module, _, self.name = path.rpartition(".")

    def __call__(self) -> None:
        raise TypeError("only callable because pickle insists")


class _Call(NamedTuple):
    """A call that the unpickler will make."""

    function: _Name
    arguments: tuple[Any, ...]


class Record(NamedTuple):
    """A storage in a file. Its dtype is that of the first tensor that used it, or uint8."""

    key: str
    storage: Storage
    dtype: dtypes.dtype
    device: devices.device


def _no_hooks() -> OrderedDict[int, Any]:
    return OrderedDict()


def _is_parametrized(obj: Any) -> bool:
    is_generated = isinstance(obj, Module) and "__reduce_ex__" in vars(type(obj))
    return is_generated and parametrize.is_parametrized(obj)


def _is_rebuilt_hook(hook: Any) -> bool:
    """PyTorch cannot pickle this hook of `weight_norm`. refflow adds it again on loading."""
    return type(hook) is partial and hook.func is parametrizations._rename_hook_keys


class _TorchPickling(pickle._Pickler):
    """Extends the pure Python pickler, since the C one refuses names that it cannot import."""

    write: Any
    memo: Any
    memoize: Any
    proto: int
    save_reduce: Any

    def prepare(self, legacy: bool, gather: Gather) -> None:
        self._gather = gather
        self.records: dict[Storage, Record] = {}
        self._names: dict[str, _Name] = {}
        self._torch_name = cache(names.torch_name)
        self._id_tail = (None,) if legacy else ()

    def _name(self, path: str) -> _Name:
        return self._names.setdefault(path, _Name(f"torch.{path}"))

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if self._gather and isinstance(obj, Tensor) and obj.is_global:
            obj = self._gather(obj)
        elif isinstance(obj, dtypes.dtype | memory_format):
            obj = self._name(obj.name)
        elif obj is Tensor or obj is Parameter:
            obj = self._name("Tensor" if obj is Tensor else "nn.parameter.Parameter")
        elif isinstance(obj, (type, *FUNCTION_TYPES)) and names.is_ours(obj):
            if id(obj) not in self.memo and (found := self._torch_name(obj)):
                obj = self._name(".".join(found).removeprefix("torch."))
        elif type(obj) is partial and obj.func is _in_place_only:
            obj = obj.args[0]
        is_new = id(obj) not in self.memo
        if type(obj) is _Name and is_new:
            self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())
            self.memoize(obj)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]
            if is_new and _is_parametrized(obj):
                self._call(parametrize._inject_new_class, obj)
                for name in obj.parametrizations:
                    self._call(parametrize._inject_property, obj, name)

    def _call(self, function: Any, *arguments: Any) -> None:
        """Makes the unpickler call a function for its side effect."""
        self.save_reduce(function, arguments)
        self.write(pickle.POP)

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, TypedStorage | UntypedStorage):
            obj = self._record(obj._storage, obj._dtype, obj.device)
        if type(obj) is not Record:
            return None
        count = obj.storage.nbytes // obj.dtype.itemsize
        kind = self._name(STORAGE_NAMES[obj.dtype])
        return ("storage", kind, obj.key, str(obj.device), count, *self._id_tail)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor) and type(obj).__reduce_ex__ is Tensor.__reduce_ex__:
            return self._any_tensor(obj)
        if isinstance(obj, Size):
            return self._name("Size"), (tuple(obj),)
        if isinstance(obj, devices.device):
            return self._name("device"), (obj.type,) if obj.index is None else (obj.type, obj.index)
        if isinstance(obj, layout):
            return self._name("serialization._get_layout"), (f"torch.{obj.name}",)
        if isinstance(obj, SparseTensor):
            if isinstance(obj, Parameter):
                arguments = obj.detach(), obj.requires_grad, _no_hooks()
                return self._name("_utils._rebuild_parameter"), arguments
            flags = (obj.is_coalesced(),) if obj.is_sparse else ()
            parts = *obj._pattern.indices, obj._stored, obj.shape, *flags
            return self._name("_utils._rebuild_sparse_tensor"), (obj.layout, parts)
        if type(obj) is Generator and obj.device.type == "cpu":
            # Save a list, since PyTorch would read a legacy file's tensor before it is filled.
            state = _Call(self._name("ByteTensor"), (obj.get_state().tolist(),))
            return Generator, (obj.device,), (obj.initial_seed(), None, state)
        if type(obj) is _Call:
            return tuple(obj)
        if type(obj) in names.RESULTS:
            return self._name(f"return_types.{names.RESULTS[type(obj)].split()[0]}"), (tuple(obj),)
        if isinstance(obj, FUNCTION_TYPES):
            member = names.owner_of(obj) if names.is_ours(obj) else None
            return (getattr, member) if member else NotImplemented
        if type(obj) is OrderedDict and any(map(_is_rebuilt_hook, obj.values())):
            kept = ((key, hook) for key, hook in obj.items() if not _is_rebuilt_hook(hook))
            return OrderedDict, (), None, None, kept
        if hasattr(type(obj), "_torch_attributes") or isinstance(obj, Module):
            return self._instance(obj)
        return NotImplemented

    def _instance(self, obj: Any) -> Any:
        if names.is_ours(type(obj)) and "_orig_mod" in getattr(obj, "_modules", ()):
            return self._name("compile"), (obj._orig_mod,)
        reduced = obj.__reduce_ex__(self.proto)
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        function, arguments, state, *items = reduced
        if function is parametrize._blank:  # Its class is created by the calls that `save` adds.
            function, arguments = vars(copyreg)["_reconstructor"], (arguments[0], object, None)
        if hasattr(type(obj), "_torch_attributes"):
            state = state | obj._torch_attributes()
        return function, arguments, state, *items

    def _record(self, storage: Storage, dtype: dtypes.dtype, device: devices.device) -> Record:
        if dtype not in STORAGE_NAMES or storage.nbytes % dtype.itemsize:
            dtype = dtypes.uint8
        key = str(len(self.records))
        return self.records.setdefault(storage, Record(key, storage, dtype, device))

    def _any_tensor(self, tensor: Tensor) -> tuple[_Name, tuple[Any, ...]]:
        kind = type(tensor)
        has_own_state = kind.__getstate__ is not object.__getstate__
        state = tensor.__getstate__() if has_own_state else pickling.attributes_of(tensor) or None
        if isinstance(tensor, Parameter):
            arguments = Tensor._alias(tensor), tensor.requires_grad, _no_hooks()
            if state is None:
                return self._name("_utils._rebuild_parameter"), arguments
            return self._name("_utils._rebuild_parameter_with_state"), (*arguments, state)
        function, plain = self._plain_tensor(tensor)
        # This is a `Buffer`, which PyTorch saves as a tensor.
        if kind.__module__ == Parameter.__module__:
            kind = Tensor
        if kind is Tensor and state is None:
            return function, plain
        return self._name("_tensor._rebuild_from_type_v2"), (function, kind, plain, state)

    def _plain_tensor(self, tensor: Tensor) -> tuple[_Name, tuple[Any, ...]]:
        own = tensor._desc
        geometry = own.shape, own.strides, tensor.requires_grad
        if tensor.is_meta:
            return self._name("_utils._rebuild_meta_tensor_no_storage"), (own.dtype, *geometry)
        record = self._record(tensor._storage, own.dtype, own.device)
        arguments = record, tensor.storage_offset(), *geometry, _no_hooks()
        bits = {name: True for name in ("conj", "neg") if getattr(own, name)}
        tail = (bits,) if bits else ()
        if record.dtype is own.dtype:
            return self._name("_utils._rebuild_tensor_v2"), (*arguments, *tail)
        return self._name("_utils._rebuild_tensor_v3"), (*arguments, own.dtype, *tail)


def pickled(
    obj: Any, module: Any, protocol: int, legacy: bool, gather: Gather = None
) -> tuple[bytes, list[Record]]:
    kind: Any = _TorchPickling
    if module is not pickle:
        if not issubclass(module.Pickler, pickle._Pickler):
            raise TypeError(f"save(): {module.__name__}.Pickler must extend pickle's in Python")
        kind = type("Pickler", (_TorchPickling, module.Pickler), {})
    buffer = io.BytesIO()
    pickler = kind(buffer, protocol)
    pickler.prepare(legacy, gather)
    pickler.dump(obj)
    return buffer.getvalue(), list(pickler.records.values())
