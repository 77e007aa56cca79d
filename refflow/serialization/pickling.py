"""Pickles an object as PyTorch would, under PyTorch's names, with its storages set aside."""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from refflow.core import copying, devices, dtypes
from refflow.core.layout import Size, layout
from refflow.core.storage import Storage
from refflow.core.tensor import Tensor
from refflow.nn.parameter import Parameter
from refflow.ops.storages import TypedStorage, UntypedStorage
from refflow.serialization.vocabulary import STORAGE_NAMES

Gather = Callable[[Tensor], Tensor] | None
"""Gives a local tensor to save in place of a global one."""


class _Name:
    """Something in PyTorch. It is written by name, and never imported."""

    def __init__(self, path: str) -> None:
        self.module, _, self.name = path.rpartition(".")

    def __call__(self) -> None:
        raise TypeError("only callable because pickle insists")


class Record(NamedTuple):
    """A storage in a file. Its dtype is that of the first tensor that used it, or uint8."""

    key: str
    storage: Storage
    dtype: dtypes.dtype
    device: devices.device


def _no_hooks() -> OrderedDict[int, Any]:
    return OrderedDict()


class _TorchPickling(pickle._Pickler):
    """Python's pickler in C refuses to write a name that it cannot import."""

    write: Any
    memo: Any
    memoize: Any

    def prepare(self, legacy: bool, gather: Gather) -> None:
        self._gather = gather
        self.records: dict[Storage, Record] = {}
        self._names: dict[str, _Name] = {}
        self._id_tail = (None,) if legacy else ()

    def _name(self, path: str) -> _Name:
        return self._names.setdefault(path, _Name(f"torch.{path}"))

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if self._gather and isinstance(obj, Tensor) and obj.is_global:
            obj = self._gather(obj)
        elif isinstance(obj, dtypes.dtype):
            obj = self._name(obj.name)
        elif obj is Tensor or obj is Parameter:
            obj = self._name("Tensor" if obj is Tensor else "nn.parameter.Parameter")
        if type(obj) is _Name and id(obj) not in self.memo:
            self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())
            self.memoize(obj)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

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
        return NotImplemented

    def _record(self, storage: Storage, dtype: dtypes.dtype, device: devices.device) -> Record:
        if dtype not in STORAGE_NAMES or storage.nbytes % dtype.itemsize:
            dtype = dtypes.uint8
        key = str(len(self.records))
        return self.records.setdefault(storage, Record(key, storage, dtype, device))

    def _any_tensor(self, tensor: Tensor) -> tuple[_Name, tuple[Any, ...]]:
        kind = type(tensor)
        has_own_state = kind.__getstate__ is not object.__getstate__
        state = tensor.__getstate__() if has_own_state else copying.attributes_of(tensor) or None
        if isinstance(tensor, Parameter):
            arguments = Tensor._alias(tensor), tensor.requires_grad, _no_hooks()
            if state is None:
                return self._name("_utils._rebuild_parameter"), arguments
            return self._name("_utils._rebuild_parameter_with_state"), (*arguments, state)
        function, plain = self._plain_tensor(tensor)
        if kind.__module__ == Parameter.__module__:  # a Buffer, which PyTorch saves as a tensor
            kind = Tensor
        if kind is Tensor and state is None:
            return function, plain
        return self._name("_tensor._rebuild_from_type_v2"), (function, kind, plain, state)

    def _plain_tensor(self, tensor: Tensor) -> tuple[_Name, tuple[Any, ...]]:
        own = tensor._layout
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
