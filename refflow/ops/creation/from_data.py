"""Tensors from Python data and from NumPy arrays."""

from __future__ import annotations

import array
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from refflow.core.dispatch.arguments import Data, Options
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy
from refflow.core.interop import arrays, dlpack
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.dtypes import Category
from refflow.core.tensor.metadata import MAX_DIMS, Shape, TensorMeta, dense, strided
from refflow.core.tensor.promotion import dtype_of_number, promote_types
from refflow.core.tensor.storage import Array, Storage, borrowed_storage
from refflow.core.tensor.tensor import from_array, wrap
from refflow.ops.creation.options import create
from refflow.ops.rules.operands import overflows
from refflow.ops.rules.result_meta import PRESERVE

_NUMBER_TYPES, _SEQUENCE_TYPES = {bool, int, float, complex}, {list, tuple}
_ARRAY_CODES = {dtypes.float32: "f", dtypes.float64: "d", dtypes.int64: "q", dtypes.int32: "i"}


@op()
def from_numpy(ndarray: Data) -> Tensor:
    """Returns a tensor that shares the array's memory.

    If the array is read-only, so is the tensor.
    """
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected an np.ndarray, not {type(ndarray).__name__}")
    dtype = dtypes.of_numpy(ndarray.dtype)
    if obstacle := _why_not_shareable(ndarray):
        raise ValueError(f"{obstacle}; copy the array first")
    strides = [abs(stride) // dtype.itemsize for stride in ndarray.strides]
    meta = strided(ndarray.shape, strides, dtype, devices.CPU, False, False)
    return wrap(borrowed_storage(ndarray, meta.nbytes), 0, meta)


def _why_not_shareable(values: Array) -> str | None:
    flags, strides = values.flags, []
    if not flags.c_contiguous:
        strides = [stride for stride, n in zip(values.strides, values.shape, strict=True) if n > 1]
    if strides and min(strides) < 0:
        return f"a tensor cannot have the negative strides {values.strides}"
    if not flags.aligned or any([stride % values.itemsize for stride in strides]):
        return f"the array, with strides {values.strides}, is not aligned to its element size"
    return None if values.dtype.isnative else f"{values.dtype} is not in this machine's byte order"


@op()
def tensor(data: Data, **options: Unpack[Options]) -> Tensor:
    """Copies a number, nested sequences, an array or a tensor into a new tensor without history.

    Python floats get the default dtype, while NumPy's arrays and numbers keep their own.

    >>> refflow.tensor([[1, 2], [3, 4.5]])
    tensor([[1.0000, 2.0000],
            [3.0000, 4.5000]])
    """
    if isinstance(data, np.ndarray):
        data = from_array(data) if _why_not_shareable(data) else from_numpy(data)
    if isinstance(data, Tensor):
        source = data.detach()
        return create(options, data.shape, lambda to: copy(to, source), model=data, format=PRESERVE)
    values = _from_sequences(data, options.get("dtype"))

    def moved(meta: TensorMeta) -> Tensor:
        return values if meta.device is devices.CPU else values.to(meta.device)

    return create(options, values._desc.shape, moved, values.dtype)


@op()
def as_tensor(
    data: Data, dtype: dtypes.dtype | None = None, device: Device | None = None
) -> Tensor:
    """Converts `data` to a tensor without copying if possible, and keeps autograd history."""
    if isinstance(data, np.ndarray) and not _why_not_shareable(data):
        data = from_numpy(data)
    elif not isinstance(data, Tensor) and hasattr(data, "__cuda_array_interface__"):
        data = dlpack.from_cuda_array(data)
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


@op("Tensor.")
def new_tensor(self: Tensor, data: Data, **options: Unpack[Options]) -> Tensor:
    """Copies `data` into a new tensor with the dtype and device of this tensor."""
    options["dtype"] = options.get("dtype") or self.dtype
    options["device"] = options.get("device") or self.device
    return tensor(data, **options)


@op()
def asarray(
    obj: Data,
    *,
    dtype: dtypes.dtype | None = None,
    device: Device | None = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """Converts `obj` to a tensor as `as_tensor` does, and also accepts buffers.

    `copy` forces a copy if True and forbids one if False.
    """
    if isinstance(obj, bytes | bytearray | memoryview | array.array):
        obj = frombuffer(obj, dtype=dtype or get_default_dtype())
    elif hasattr(obj, "untyped"):  # It is a storage, whose bytes are read as the dtype.
        obj = obj.untyped()._vector(dtype or getattr(obj, "dtype", get_default_dtype()))
    elif isinstance(obj, np.ndarray) and not _why_not_shareable(obj):
        obj = from_numpy(obj)
    elif not isinstance(obj, Tensor) and hasattr(obj, "__cuda_array_interface__"):
        obj = dlpack.from_cuda_array(obj)
    elif dlpack.is_capsule(obj):
        obj = dlpack.from_dlpack(obj)
    made = as_tensor(obj, dtype, device)
    if copy is False and made is not obj:
        raise ValueError(f"this {type(obj).__name__} cannot become such a tensor without a copy")
    made = made.clone() if copy and made is obj else made
    if requires_grad is None or requires_grad == made.requires_grad:
        return made
    return made.requires_grad_() if requires_grad else made.detach()


@op()
def frombuffer(
    buffer: Data,
    *,
    dtype: dtypes.dtype,
    count: int = -1,
    offset: int = 0,
    requires_grad: bool = False,
) -> Tensor:
    """Returns a vector that shares the bytes of a buffer.

    It starts at `offset`, which must be aligned for the dtype.
    """
    return from_numpy(np.frombuffer(buffer, dtype.numpy, count, offset)).requires_grad_(
        requires_grad
    )


def _from_sequences(data: Any, dtype: dtypes.dtype | None) -> Tensor:
    """Converts nested sequences to a tensor, by default of the dtype that their numbers
    promote to.
    """
    found: set[dtypes.dtype] = set()
    # Without a dtype, None raises another error while the dtype is inferred.
    if data is None and dtype is not None:
        raise TypeError("data must hold numbers, not NoneType")
    shape, numbers = _flatten(data, found)
    natural = functools.reduce(promote_types, found) if found else get_default_dtype()
    dtype = dtype or natural
    if numbers and dtype in _ARRAY_CODES:
        try:
            packed = array.array(_ARRAY_CODES[dtype], numbers)
        except (TypeError, OverflowError):  # The numbers need a cast, or do not fit.
            pass
        else:
            memory = np.frombuffer(packed, np.uint8)
            storage = Storage(len(memory), memory, packed.buffer_info()[0])
            return wrap(storage, 0, dense(shape, dtype))
    return from_array(_cast_numbers(numbers, natural, dtype).reshape(shape))


def _cast_numbers(numbers: list[Any], natural: dtypes.dtype, dtype: dtypes.dtype) -> Array:
    if natural.is_complex and not dtype.is_complex:
        raise TypeError(f"complex numbers cannot be converted to {dtype.name}")
    if dtype.category is Category.INTEGER and numbers:
        for end in (min(numbers), max(numbers), *filter(math.isnan, numbers)):
            if overflows(end, dtype):
                error = ValueError if dtype is natural else RuntimeError
                raise error(f"{end} cannot be converted to {dtype.name} without overflow")
    exact = np.array(numbers, dtypes.widest(dtype).numpy if dtype.is_inexact else None)
    # Passing through floats may have lost digits.
    if dtype.category is Category.INTEGER and exact.dtype.kind == "f":
        exact = np.array([int(number) % 2**64 for number in numbers], np.uint64)
    with np.errstate(all="ignore"):
        return arrays.cast(exact, dtype)


def _flatten(data: Any, found: set[dtypes.dtype]) -> tuple[Shape, list[Any]]:
    """Returns the shape and the numbers of nested sequences, and adds their dtypes to `found`."""
    shape: list[int] = []
    level = [data]
    while len(shape) <= MAX_DIMS:
        kinds = set(map(type, level))
        if kinds <= _NUMBER_TYPES:
            found.update([dtype_of_number(kind()) for kind in kinds])
            return tuple(shape), level
        if not kinds <= _SEQUENCE_TYPES:
            level = [_to_python(item, found) for item in level]
            is_sequence = {type(item) is list for item in level}
            if True not in is_sequence:
                return tuple(shape), level
            if False in is_sequence:
                raise TypeError(f"dim {len(shape)} mixes numbers with sequences")
        lengths = list(dict.fromkeys(map(len, level)))
        if len(lengths) > 1:
            raise ValueError(
                f"expected a sequence of length {lengths[0]} at dim {len(shape)}, not {lengths[1]}"
            )
        shape.append(lengths[0])
        level = list(itertools.chain.from_iterable(level))
    raise ValueError(f"data is nested more than {MAX_DIMS} deep")


def _is_sequence(item: Any) -> bool:
    """Returns whether it has a length and items by position, even if its class is no `Sequence`."""
    has_items = hasattr(type(item), "__len__") and hasattr(type(item), "__getitem__")
    return has_items and not isinstance(item, str | bytes | Mapping)


def _to_python(item: Any, found: set[dtypes.dtype]) -> Any:
    """Converts an item to a Python number or a list, and adds its dtype to `found`."""
    if isinstance(item, Tensor):
        found.add(item.dtype)
        return item.item() if item.numel() == 1 else item.tolist()
    if isinstance(item, np.generic | np.ndarray):
        found.add(dtypes.of_numpy(item.dtype))
        return list(item) if isinstance(item, np.ndarray) and item.ndim else item.item()
    if isinstance(item, int | float | complex):
        found.add(dtype_of_number(item))
        return item
    if _is_sequence(item):
        return list(itertools.islice(item, len(item)))
    error = TypeError if isinstance(item, str | bytes) else RuntimeError
    raise error(f"data must hold numbers, not {type(item).__name__}")
