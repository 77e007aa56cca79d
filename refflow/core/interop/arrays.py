"""Reading a tensor's memory as a NumPy array, and rounding an array into it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor


def laid_over(memory: Array, offset: int, meta: TensorMeta) -> Array:
    """The elements that `meta` picks out of some bytes. NumPy checks that they are all there."""
    if not meta.numel:  # the offset of an empty tensor may point anywhere
        return np.empty(meta.shape, meta.dtype.numpy)
    if meta.is_row_major:
        return np.ndarray(meta.shape, meta.dtype.numpy, memory, offset)
    itemsize = meta.dtype.itemsize
    steps = zip(meta.shape, meta.strides, strict=True)
    strides = [stride * itemsize if size > 1 else 0 for size, stride in steps]
    return np.ndarray(meta.shape, meta.dtype.numpy, memory, offset, strides)


def memory_of(tensor: Tensor) -> Array:
    """The tensor's own memory, without regard for its `conj` and `neg` bits."""
    return laid_over(tensor._storage.host_bytes(), tensor._offset, tensor._meta)


def read(tensor: Tensor, dtype: dtypes.dtype | None = None) -> Array:
    """The tensor's values, in a dtype that holds them. It may be the tensor's own memory."""
    meta, dtype = tensor._meta, dtype or tensor.dtype
    if dtype is not meta.dtype and meta.nbytes < meta.numel * meta.dtype.itemsize:
        # Elements share memory, as those of `expand` and `unfold` do: convert each place once.
        wide = cast(laid_over(tensor._storage.host_bytes(), tensor._offset, meta.span), dtype)
        return apply_bits(laid_over(wide, 0, meta.replace(dtype=dtype)), meta)
    return apply_bits(cast(memory_of(tensor), dtype), meta)


def write(tensor: Tensor, values: Any) -> None:
    """Rounds `values` to the tensor's dtype and broadcasts them into it."""
    memory = memory_of(tensor)
    memory[...] = apply_bits(cast(np.asarray(values), tensor.dtype), tensor._meta)


def cast(values: Array, dtype: dtypes.dtype) -> Array:
    """Converts as PyTorch does. Silence NumPy's floating-point warnings around it."""
    if values.dtype == dtype.numpy:
        return values
    if values.dtype.kind not in "biufc":  # one of ml_dtypes', which convert to little else
        values = values.astype(dtypes.accumulator(dtypes.of_numpy(values.dtype)).numpy)
    if values.dtype.kind == "c" and not dtype.is_complex and dtype is not dtypes.bool:
        values = values.real
    if values.dtype.kind == "f" and dtype is dtypes.uint8:  # so that -1.0 is 255 on every machine
        values = values.astype(np.int64)
    through = dtypes.accumulator(dtype)  # float64 reaches 16 bits by way of float32
    return values.astype(through.numpy, copy=False).astype(dtype.numpy, copy=False)


def normalize_bools(values: Array) -> Array:
    """Any byte but 0 is true, as in Pillow's masks. NumPy sorts and saves bools by their bytes."""
    if values.dtype == bool and values.view(np.uint8).max(initial=0) > 1:
        return np.asarray(values.view(np.uint8) != 0)
    return values


def apply_bits(values: Array, meta: TensorMeta) -> Array:
    if meta.conj:
        values = np.asarray(np.conjugate(values))
    return np.asarray(-values) if meta.neg else values
