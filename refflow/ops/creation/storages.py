"""Storage objects, which expose a tensor's memory, and ops that share, pin or map memory."""

from __future__ import annotations

import importlib
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self, Unpack

from refflow.core import messages
from refflow.core.dispatch import backend
from refflow.core.dispatch.arguments import Data, Options
from refflow.core.dispatch.backend import host_backend
from refflow.core.dispatch.op import op
from refflow.core.interop import mappings
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.devices import CPU, META, Device
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.storage import PinnedRegion, Storage, borrowed_storage
from refflow.core.tensor.tensor import wrap
from refflow.ops.creation.factories import empty
from refflow.ops.creation.from_data import tensor


class _PublicStorage:
    """The methods of both storage classes. Each is a handle, and several may share one memory."""

    _storage: Storage
    _dtype: dtypes.dtype
    device: devices.device

    def __init__(self, content: Any, dtype: dtypes.dtype, device: Device | None) -> None:
        make: Any = empty if isinstance(content, int) else tensor
        content = content if isinstance(content, int) else list(content)
        made = make(content, dtype=dtype, device=CPU if device is None else device)
        self._storage, self._dtype, self.device = made._storage, dtype, made.device

    @classmethod
    def _of(cls, storage: Storage, device: devices.device, dtype: dtypes.dtype) -> Self:
        self = object.__new__(cls)
        self._storage, self._dtype, self.device = storage, dtype, device
        return self

    def _vector(self, dtype: dtypes.dtype | None = None) -> Tensor:
        """Views the memory as a vector of as many whole elements as it holds."""
        dtype = dtype or self._dtype
        return wrap(self._storage, 0, dense([self.nbytes() // dtype.itemsize], dtype, self.device))

    def _like(self, vector: Tensor) -> Self:
        if vector._storage is self._storage:
            return self
        return self._of(vector._storage, vector.device, self._dtype)

    def nbytes(self) -> int:
        return self._storage.nbytes

    def __sizeof__(self) -> int:
        return super().__sizeof__() + self.nbytes()

    def element_size(self) -> int:
        return self._dtype.itemsize

    def size(self) -> int:
        return self.nbytes() // self.element_size()

    __len__ = size

    def data_ptr(self) -> int:
        return self._vector().data_ptr()

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def untyped(self) -> UntypedStorage:
        return UntypedStorage._of(self._storage, self.device, dtypes.uint8)

    def tolist(self) -> Any:
        return self._vector().tolist()

    def __iter__(self) -> Iterator[Any]:
        yield from self.tolist()

    def __getitem__(self, index: Any) -> Any:
        return self._vector()[operator.index(index)].item()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._vector().data[index] = value

    def fill_(self, value: Any) -> Self:
        self[:] = value
        return self

    def copy_(self, source: _PublicStorage, non_blocking: bool | None = None) -> Self:
        if source.size() != self.size():
            raise RuntimeError(f"copy_(): cannot copy {source.size()} elements to {self.size()}")
        self._vector().data.copy_(source._vector())
        return self

    def clone(self) -> Self:
        return self._like(self._vector().clone())

    def to(self, *, device: Device, non_blocking: bool = False) -> Self:
        return self._like(self._vector().to(device))

    def cpu(self) -> Self:
        return self.to(device=CPU)

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Self:
        return self.to(device="cuda" if device is None else device)

    def is_shared(self) -> bool:
        return is_shared(self._vector())

    def share_memory_(self) -> Self:
        share_memory_(self._vector())
        return self

    def is_pinned(self) -> bool:
        return is_pinned(self._vector())

    def pin_memory(self) -> Self:
        return self._like(pin_memory(self._vector()))

    def __repr__(self) -> str:
        values = ["..."] if self.device is META else self.tolist()
        dtype = f"dtype={self._dtype}, " if isinstance(self, TypedStorage) else ""
        kind = f"refflow.{type(self).__name__}({dtype}device={self.device})"
        return "".join(f" {value}\n" for value in values) + f"[{kind} of size {self.size()}]"


class UntypedStorage(_PublicStorage):
    """A sequence of bytes, made from a size or from values. A slice shares its memory."""

    def __init__(
        self, content: int | Sequence[int] = 0, /, *, device: Device | None = None
    ) -> None:
        super().__init__(content, dtypes.uint8, device)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        span = range(self.nbytes())[index]
        if span.step != 1:
            raise RuntimeError(f"a slice of a storage must have the step 1, not {span.step}")
        if self.device is META:
            return self._of(Storage(len(span)), META, self._dtype)
        part = borrowed_storage(self._storage.lend()[index], len(span))
        return self._of(part, self.device, self._dtype)

    @classmethod
    def from_file(
        cls, filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0
    ) -> Self:
        """Maps the first `nbytes` of a file.

        If `shared`, writes reach the file, which is created or extended as needed.
        """
        if nbytes < 0:
            raise RuntimeError(f"cannot map {nbytes} bytes of {filename}")
        try:
            descriptor = os.open(filename, os.O_RDWR | os.O_CREAT if shared else os.O_RDONLY, 0o600)
            try:
                if (size := os.fstat(descriptor).st_size) < nbytes:
                    if not shared:
                        raise RuntimeError(f"{filename} has only {size:,} of {nbytes:,} bytes")
                    os.ftruncate(descriptor, nbytes)
                if shared:
                    mapped = mappings.shared_storage(os.dup(descriptor), nbytes)
                else:
                    mapped = mappings.private_storage(descriptor, nbytes)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise RuntimeError(f"cannot map {filename}: {error.strerror}") from error
        return cls._of(mapped, CPU, dtypes.uint8)


class TypedStorage(_PublicStorage):
    """PyTorch's older storage class, which is indexed in elements of one dtype."""

    def __init__(
        self,
        content: int | Sequence[Any] = 0,
        /,
        *,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
        wrap_storage: UntypedStorage | None = None,
    ) -> None:
        super().__init__(content, dtype or get_default_dtype(), device)
        if wrap_storage is not None:
            self._storage, self.device = wrap_storage._storage, wrap_storage.device

    @property
    def dtype(self) -> dtypes.dtype:
        return self._dtype

    def type(self, dtype: Any = None) -> Any:
        """Converts to a class such as `FloatStorage`. Without one, returns this storage's name."""
        if dtype is None:
            return f"{messages.package}.storage.TypedStorage"
        return self._cast(dtype.dtype)

    def _cast(self, dtype: dtypes.dtype) -> TypedStorage:
        return TypedStorage._of(self._vector().to(dtype)._storage, self.device, dtype)

    def __getattr__(self, name: str) -> Any:
        """Provides the casts, such as `float()` and `long()`."""
        if name not in dtypes.BY_METHOD:
            raise AttributeError(f"a storage has no attribute {name!r}")
        return lambda: self._cast(dtypes.BY_METHOD[name])


def elements_of(source: Any, model: Tensor) -> Tensor:
    """Checks that `model` can be set to a storage, and views that as a vector of its dtype."""
    if not isinstance(source, _PublicStorage):
        raise TypeError(f"source must be a tensor or a storage, not {type(source).__name__}")
    if isinstance(source, TypedStorage) and source.dtype is not model.dtype:
        raise RuntimeError(f"a storage of {source.dtype.name} cannot hold {model.dtype.name}")
    if source.device is not model.device:
        raise RuntimeError(f"the storage is on {source.device}, but the tensor on {model.device}")
    if source._storage.address % model.dtype.to_real().itemsize:
        raise RuntimeError(f"the storage is not aligned for {model.dtype.name}")
    return source._vector(model.dtype)


@op()
def is_storage(obj: Data) -> bool:
    """Returns whether `obj` is a storage, typed or not."""
    return isinstance(obj, _PublicStorage)


@op("Tensor.")
def untyped_storage(self: Tensor) -> Any:
    """Returns the `UntypedStorage` of all the memory that this tensor is a view of."""
    return UntypedStorage._of(self._storage, self.device, dtypes.uint8)


@op("Tensor.")
def storage(self: Tensor) -> Any:
    """Returns this tensor's memory as a `TypedStorage` of its dtype."""
    return TypedStorage._of(self._storage, self.device, self.dtype)


@op("Tensor.", mutates=True)
def share_memory_(self: Tensor) -> Tensor:
    """Moves the storage to memory that child processes share. A `cuda` tensor stays as it is.

    NumPy arrays that shared the old memory keep it, and no longer follow the tensor.
    """
    if self.is_meta:
        raise RuntimeError("a tensor on the meta device has no memory to share")
    if self.is_cpu:
        mappings.share(self._storage)
    return self


@op("Tensor.")
def is_shared(self: Tensor) -> bool:
    """Returns whether the storage is shared or mapped from a file.

    It is true of every `cuda` tensor.
    """
    return self.is_cuda or isinstance(self._storage.owner, mappings.Mapping)


@op("Tensor.")
def is_pinned(self: Tensor, device: Device | None = None) -> bool:
    """Returns whether the storage is in page-locked host memory."""
    return self.is_cpu and isinstance(self._storage.owner, PinnedRegion)


@op("Tensor.")
def pin_memory(self: Tensor, device: Device | None = None) -> Tensor:
    """Returns a copy in page-locked memory, which transfers to the GPU faster. It needs a GPU."""
    if not self.is_cpu:
        raise RuntimeError(f"only a cpu tensor can be pinned, not one on {self.device}")
    if is_pinned(self):
        return self
    backend.load("cuda")
    meta = self._desc if self._desc.is_dense else dense(self.shape, self.dtype)
    memory = importlib.import_module("refflow._cuda.runtime.pinning").pinned_storage(meta.nbytes)
    with backend.using(host_backend()):
        return wrap(memory, 0, meta).copy_(self)


@op()
def from_file(
    filename: str, shared: bool | None = None, size: int | None = 0, **options: Unpack[Options]
) -> Tensor:
    """Maps the first `size` elements of a file as a vector. Writes reach the file if `shared`."""
    dtype = options.get("dtype") or get_default_dtype()
    if devices.placed(options.get("device") or CPU) is not CPU or options.get("pin_memory"):
        raise RuntimeError("a file can only be mapped to cpu memory that is not pinned")
    mapped = UntypedStorage.from_file(filename, bool(shared), (size or 0) * dtype.itemsize)
    return mapped._vector(dtype).requires_grad_(bool(options.get("requires_grad")))
