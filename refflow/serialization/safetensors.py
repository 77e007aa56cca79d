"""The safetensors format: named tensors, and nothing that could run."""

from __future__ import annotations

import os
from typing import Any

from refflow.core import dtypes
from refflow.core.devices import Device
from refflow.core.tensor import Tensor
from refflow.ops.from_data import tensor

_DTYPES = {
    "BOOL": dtypes.bool,
    "BF16": dtypes.bfloat16,
    "C64": dtypes.complex64,
    **{f"F{bits}": dtypes.BY_NAME[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": dtypes.BY_NAME[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": dtypes.BY_NAME[f"uint{bits}"] for bits in (8, 16, 32, 64)},
}


def load_safetensors(filename: str | os.PathLike[str], device: Device = "cpu") -> dict[str, Tensor]:
    """Every tensor in a `.safetensors` file, by name, in memory of its own."""
    import safetensors

    with open(filename, "rb"):  # for the system's own error, which names the path
        pass
    opener: Any = safetensors.safe_open
    try:
        with opener(filename, framework="numpy") as file:
            return {name: _read(file, name, device) for name in file.offset_keys()}
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"cannot read {os.fspath(filename)} as safetensors: {error}") from None


def _read(file: Any, name: str, device: Device) -> Tensor:
    stored = file.get_slice(name).get_dtype()
    if stored not in _DTYPES:
        raise TypeError(f"{name} has the dtype {stored}, which refflow lacks")
    wanted = _DTYPES[stored].numpy  # first, since this is what teaches NumPy bfloat16
    return tensor(file.get_tensor(name).view(wanted), device=device)
