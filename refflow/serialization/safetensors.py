"""The safetensors format, which holds named tensors and no code.

A file consists of the header's length in 8 bytes, the header in JSON, and the tensors' bytes.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.metadata import MAX_DIMS, TensorMeta, dense
from refflow.core.tensor.storage import Storage
from refflow.core.tensor.tensor import wrap
from refflow.serialization.destination import File, writing
from refflow.serialization.formats import Format, identify
from refflow.serialization.source import CheckpointError, Source, corrupt

_DTYPES = {
    "BOOL": dtypes.bool,
    "BF16": dtypes.bfloat16,
    "C64": dtypes.complex64,
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": dtypes.float8_e4m3fnuz,
    "F8_E5M2": dtypes.float8_e5m2,
    "F8_E5M2FNUZ": dtypes.float8_e5m2fnuz,
    "F8_E8M0": dtypes.float8_e8m0fnu,
    "F4": dtypes.float4_e2m1fn_x2,  # The header counts single values along the last dim, not pairs.
    **{f"F{bits}": dtypes.BY_NAME[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": dtypes.BY_NAME[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": dtypes.BY_NAME[f"uint{bits}"] for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # This is the format's own limit.


def load_safetensors(filename: str | os.PathLike[str], device: Device = "cpu") -> dict[str, Tensor]:
    """Returns every tensor in a `.safetensors` file by name, each in its own memory."""
    with open(filename, "rb") as file:
        try:
            with Source(file) as source:
                if identify(source) is not Format.SAFETENSORS:
                    raise CheckpointError("it is in PyTorch's format; use refflow.load")
                return {name: tensor.to(device) for name, tensor in read(source).items()}
        except CheckpointError as error:
            raise ValueError(f"cannot read {os.fspath(filename)} as safetensors: {error}") from None


def save_safetensors(
    tensors: Mapping[str, Tensor], filename: File, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes the values of each tensor. Strides and sharing between tensors are not preserved."""
    import json

    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == _METADATA or not isinstance(tensor, Tensor):
            raise ValueError(f"save_safetensors(): {name!r} is not the name of a tensor")
        if tensor.is_global:
            raise ValueError(f"save_safetensors(): {name} is global; use save(global_dst_rank=)")
        if tensor.dtype not in _CODES:
            raise ValueError(f"save_safetensors(): the format lacks {name}'s {tensor.dtype.name}")
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    if not all(isinstance(each, str) for pair in (metadata or {}).items() for each in pair):
        raise ValueError("save_safetensors(): metadata must map strings to strings")
    # This order keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.itemsize
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":
            shape[-1:] = [2 * prod(shape[-1:])]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with writing(filename) as destination:
        destination.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            destination.write(np.ascontiguousarray(arrays.read(tensor)).reshape(-1).view(np.uint8))
        destination.flush()


def read(source: Source, place: Callable[[Storage], Any] | None = None) -> dict[str, Tensor]:
    """Reads the tensors. `place` may move each storage, and returns it as a public storage."""
    import json

    length = int.from_bytes(source.read(source.start, 8, "the header's length"), "little")
    source.require(source.start + 8, length, "the header")
    if length > _LARGEST_HEADER:
        raise corrupt(f"its header claims {length:,} bytes")
    try:
        header = json.loads(source.read(source.start + 8, length, "the header").decode())
    except (ValueError, RecursionError) as error:
        raise corrupt(f"its header is not JSON ({error})") from None
    header.pop(_METADATA, None)
    entries = sorted((_entry(*item) for item in header.items()), key=lambda entry: entry[:2])
    data, expected = source.start + 8 + length, 0
    for start, end, name, _ in entries:
        if start != expected:
            raise corrupt(f"{name} does not start where the tensor before it ends")
        expected = end
    source.require(data, expected, "its tensors' data")
    if data + expected != source.end:
        raise corrupt(f"{source.end - data - expected:,} bytes follow its last tensor")
    tensors = {}
    for start, end, name, meta in entries:
        storage = source.storage(data + start, end - start, name, meta.dtype.itemsize)
        if place is not None:
            placed = place(storage)
            storage, meta = placed._storage, meta.replace(device=placed.device)
        tensors[name] = wrap(storage, 0, meta)
    return tensors


def _entry(name: str, fields: Any) -> tuple[int, int, str, TensorMeta]:
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
            if code not in _DTYPES:
                raise CheckpointError(f"{name} has the dtype {code}, which refflow lacks")
            are_sizes = len(shape) <= MAX_DIMS and all(type(n) is int and n >= 0 for n in shape)
            if are_sizes and code == "F4":
                are_sizes, shape = prod(shape[-1:]) % 2 == 0, [*shape[:-1], prod(shape[-1:]) // 2]
            if are_sizes and prod(shape) * _DTYPES[code].itemsize == end - start:
                with suppress(RuntimeError):  # The sizes may overflow 64 bits.
                    return start, end, name, dense(shape, _DTYPES[code])
            raise corrupt(f"the shape of {name} does not match its {end - start:,} bytes")
    raise corrupt(f"the header's entry for {name} is malformed")
