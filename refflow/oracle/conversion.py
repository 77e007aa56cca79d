"""Anybody's array as one of the oracle's inputs, and back as NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.case import Input, carrier

_DLPACK_HOST = 1


def is_array(value: Any) -> bool:
    if isinstance(value, np.generic | type):
        return False
    return hasattr(value, "__dlpack__") or hasattr(value, "__array__")


def as_input(value: Any) -> Input:
    """A copy of an array of NumPy's, PyTorch's or refflow's, or of one with DLPack."""
    if isinstance(value, Tensor):
        wide = dtypes.BY_NAME[carrier(value.dtype.name)]
        return Input(np.array(arrays.read(value, wide)), value.dtype.name)
    if hasattr(value, "resolve_conj"):  # PyTorch's, whose bfloat16 NumPy cannot take
        name = str(value.dtype).rpartition(".")[2]
        value = value.detach().cpu().resolve_conj().resolve_neg()
        return Input(np.array((value.float() if name == "bfloat16" else value).numpy()), name)
    array = _numpy(value)
    name = dtypes.of_numpy(array.dtype).name
    return Input(np.array(arrays.cast(array, dtypes.BY_NAME[carrier(name)]), order="C"), name)


def _numpy(value: Any) -> Array:
    if hasattr(value, "__array__") or not hasattr(value, "__dlpack__"):
        try:
            return np.asarray(value)
        except TypeError:  # as an array on a GPU says
            if not hasattr(value, "__dlpack__"):
                raise
    is_here = value.__dlpack_device__()[0] == _DLPACK_HOST
    return np.from_dlpack(value) if is_here else np.from_dlpack(value, device="cpu")


def as_numpy(input: Input) -> Array:
    """A new array in the input's own dtype and with its strides."""
    base = np.array(arrays.cast(input.base, dtypes.BY_NAME[input.dtype]))
    return input.view.of_array(base) if input.view else base
