"""PyTorch's old storage classes, such as `FloatStorage`. Each is `TypedStorage` with one dtype."""

from __future__ import annotations

import os
from typing import Any

from refflow.core.tensor import dtypes
from refflow.ops.creation.storages import TypedStorage, UntypedStorage


class _StorageType(type):
    dtype: dtypes.dtype

    def __call__(cls, content: Any = 0, /, *, wrap_storage: Any = None) -> TypedStorage:
        return TypedStorage(content, dtype=cls.dtype, wrap_storage=wrap_storage)

    def __instancecheck__(cls, instance: Any) -> bool:
        is_typed = isinstance(instance, TypedStorage) and not instance.is_cuda
        return is_typed and instance.dtype is cls.dtype

    def from_file(
        cls, filename: str | os.PathLike[str], shared: bool = False, size: int = 0
    ) -> TypedStorage:
        """Maps the first `size` elements of a file."""
        mapped = UntypedStorage.from_file(filename, shared, size * cls.dtype.itemsize)
        return TypedStorage(dtype=cls.dtype, wrap_storage=mapped)


def storage_type(name: str, dtype: dtypes.dtype) -> Any:
    return _StorageType(name, (), {"dtype": dtype, "__module__": "refflow"})
