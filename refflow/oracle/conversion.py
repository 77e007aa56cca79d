"""Converts arrays of any framework to the oracle's inputs, and inputs to NumPy's arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import from_array
from refflow.oracle.case import Input, carrier

_DLPACK_HOST = 1


def is_array(value: Any) -> bool:
    if isinstance(value, np.generic | type):
        return False
    return hasattr(value, "__dlpack__") or hasattr(value, "__array__")


def as_input(value: Any) -> Input:
    """Copies an array from NumPy, PyTorch or refflow, or any that supports DLPack."""
    if isinstance(value, Tensor):
        wide = dtypes.BY_NAME[carrier(value.dtype.name)]
        return Input(np.array(arrays.read(value, wide)), value.dtype.name)
    # This is a PyTorch tensor, which NumPy cannot convert in bfloat16.
    if hasattr(value, "resolve_conj"):
        name = str(value.dtype).rpartition(".")[2]
        value = value.detach().cpu().resolve_conj().resolve_neg()
        return Input(
            np.array((value.float() if carrier(name) == "float32" else value).numpy()), name
        )
    array = _numpy(value)
    name = dtypes.of_numpy(array.dtype).name
    return Input(np.array(arrays.cast(array, dtypes.BY_NAME[carrier(name)]), order="C"), name)


def _numpy(value: Any) -> Array:
    if hasattr(value, "__array__") or not hasattr(value, "__dlpack__"):
        try:
            return np.asarray(value)
        except TypeError:  # An array on a GPU raises this.
            if not hasattr(value, "__dlpack__"):
                raise
    is_here = value.__dlpack_device__()[0] == _DLPACK_HOST
    return np.from_dlpack(value) if is_here else np.from_dlpack(value, device="cpu")


def like(model: Any, input: Input) -> Any:
    """Returns a new array with the input's values and strides, of the same kind as `model`."""
    if isinstance(model, Tensor):
        base = from_array(arrays.cast(input.base, dtypes.BY_NAME[input.dtype])).to(model.device)
    elif hasattr(model, "resolve_conj"):
        torch = sys.modules["torch"]
        base = torch.from_numpy(input.base.copy()).to(model.device, getattr(torch, input.dtype))
    elif hasattr(model, "__array_namespace__") and not isinstance(model, np.ndarray):
        return model.__array_namespace__().asarray(as_numpy(input))
    else:
        return as_numpy(input)
    if input.view:
        base = getattr(base, input.view.method)(*input.view.arguments)
    return base.requires_grad_() if model.requires_grad else base


def as_numpy(input: Input) -> Array:
    """Returns a new array in the input's own dtype and with its strides."""
    base = np.array(arrays.cast(input.base, dtypes.BY_NAME[input.dtype]))
    return input.view.of_array(base) if input.view else base
