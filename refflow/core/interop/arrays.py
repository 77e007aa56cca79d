"""Reads a tensor's memory as a NumPy array, and rounds an array into a tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor


def laid_over(memory: Array, offset: int, meta: TensorMeta) -> Array:
    """Returns the array that `meta` describes within `memory`. NumPy checks the bounds."""
    if not meta.numel:  # The offset of an empty tensor may point anywhere.
        return np.empty(meta.shape, meta.dtype.numpy)
    if meta.is_row_major:
        return np.ndarray(meta.shape, meta.dtype.numpy, memory, offset)
    itemsize = meta.dtype.itemsize
    steps = zip(meta.shape, meta.strides, strict=True)
    strides = [stride * itemsize if size > 1 else 0 for size, stride in steps]
    return np.ndarray(meta.shape, meta.dtype.numpy, memory, offset, strides)


def memory_of(tensor: Tensor) -> Array:
    """Returns an array over the tensor's memory, ignoring its `conj` and `neg` bits."""
    return laid_over(tensor._storage.host_bytes(), tensor._offset, tensor._desc)


def read(tensor: Tensor, dtype: dtypes.dtype | None = None) -> Array:
    """Returns the tensor's values, widened to `dtype`. The array may share the tensor's memory."""
    meta, dtype = tensor._desc, dtype or tensor.dtype
    if meta.dtype is dtypes.float4_e2m1fn_x2 and dtype is not meta.dtype:
        raise packed_error()
    if dtype is not meta.dtype and meta.nbytes < meta.numel * meta.dtype.itemsize:
        # Elements share memory, as after `expand` or `unfold`, so convert each location only once.
        wide = cast(laid_over(tensor._storage.host_bytes(), tensor._offset, meta.span), dtype)
        return apply_bits(laid_over(wide, 0, meta.replace(dtype=dtype)), meta)
    return apply_bits(cast(memory_of(tensor), dtype), meta)


def write(tensor: Tensor, values: Any) -> None:
    """Rounds `values` to the tensor's dtype and broadcasts them into it."""
    memory = memory_of(tensor)
    memory[...] = apply_bits(cast(np.asarray(values), tensor.dtype), tensor._desc)


def cast(values: Array, dtype: dtypes.dtype) -> Array:
    """Casts an array by PyTorch's rules. The caller should silence NumPy's
    floating-point warnings.
    """
    if values.dtype == dtype.numpy:
        return values
    if dtype is dtypes.float4_e2m1fn_x2 and values.any():
        raise packed_error()
    if values.dtype.kind not in "biufc":  # The dtypes of ml_dtypes convert to few others directly.
        values = values.astype(dtypes.accumulator(dtypes.of_numpy(values.dtype)).numpy)
    if values.dtype.kind == "c" and not dtype.is_complex and dtype is not dtypes.bool:
        values = values.real
    # Casting through int64 makes -1.0 become 255 on every machine.
    if values.dtype.kind == "f" and dtype is dtypes.uint8:
        values = values.astype(np.int64)
    through = dtypes.accumulator(dtype)  # As in PyTorch, float64 is rounded through float32.
    values = values.astype(through.numpy, copy=False)
    if dtype is dtypes.float8_e8m0fnu:
        return _nearest_exponent(values).view(dtype.numpy)
    if dtype is dtypes.float8_e4m3fn:  # Unlike the other formats, this one saturates.
        largest = dtypes.finfo(dtype).max
        values = np.asarray(values.clip(-largest, largest))
    return values.astype(dtype.numpy, copy=False)


def _nearest_exponent(values: Array) -> Array:
    """Rounds the magnitude of a float32 to a power of two, and returns its biased exponent."""
    bits = values.view(np.uint32) & 0x7FFFFFFF
    # A tie rounds up, except between the two smallest powers. Overflow and NaN both give 255.
    half = np.where(bits < 1 << 23, (1 << 22) - 1, 1 << 22)
    return np.asarray(np.minimum((bits + half) >> 23, 255), np.uint8)


def packed_error() -> NotImplementedError:
    return NotImplementedError(
        "float4_e2m1fn_x2 packs two numbers into each element, so it cannot be cast or computed "
        "with; use view(refflow.uint8) for its bytes"
    )


def normalize_bools(values: Array) -> Array:
    """Maps every non-zero byte of a bool array to 1.

    Pillow's masks store True as 255, and NumPy sorts bools by their bytes.
    """
    if values.dtype == bool and values.view(np.uint8).max(initial=0) > 1:
        return np.asarray(values.view(np.uint8) != 0)
    return values


def apply_bits(values: Array, meta: TensorMeta) -> Array:
    if meta.conj:
        values = np.asarray(np.conjugate(values))
    return np.asarray(-values) if meta.neg else values
