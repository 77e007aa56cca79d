"""Reads and writes a golden folder's manifest and arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import from_array
from refflow.oracle.case import carrier
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.reports import documents
from refflow.serialization import load_safetensors, save_safetensors

FORMAT, VERSION = "refflow-golden", 1
MANIFEST, SUFFIX = "manifest.json", ".safetensors"
LARGEST_MANIFEST, LARGEST_FILE = 256 * documents.MIB, 1024 * documents.MIB


class Stored(NamedTuple):
    """A tensor in a file. A complex one has an extra last dim for its real and imaginary parts."""

    dtype: str
    array: Array

    @classmethod
    def of(cls, values: Array, dtype: str) -> Stored:
        if dtypes.BY_NAME[dtype].is_complex:
            values = np.stack([values.real, values.imag], -1)
        if values.dtype.kind == "f":  # A NaN's sign and payload depend on the processor.
            values = np.where(np.isnan(values), np.nan, values)
        return cls(real_dtype(dtype), values)

    def as_complex(self) -> Array:
        return np.asarray(np.ascontiguousarray(self.array, np.float64).view(np.complex128)[..., 0])


def real_dtype(dtype: str) -> str:
    return dtypes.BY_NAME[dtype].to_real().name


def save(tensors: Mapping[str, Stored], path: Path) -> None:
    cast = {name: arrays.cast(x.array, dtypes.BY_NAME[x.dtype]) for name, x in tensors.items()}
    save_safetensors({name: from_array(array.copy()) for name, array in cast.items()}, path)


def load(path: Path) -> dict[str, Stored]:
    try:
        tensors = load_safetensors(path)
    except OSError as error:
        raise CannotCheckError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CannotCheckError(str(error)) from None
    return {
        name: Stored(x.dtype.name, np.array(arrays.read(x, dtypes.BY_NAME[carrier(x.dtype.name)])))
        for name, x in tensors.items()
    }


def digest(path: Path) -> str:
    documents.require_small(path, LARGEST_FILE)
    if not path.is_file():
        raise CannotCheckError(f"cannot read {path}: it is not a regular file")
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise CannotCheckError(f"cannot read {path}: {error.strerror}") from None


def read_manifest(folder: Path) -> dict[str, Any]:
    """Reads a manifest, and checks its fields and that it names no file outside the folder."""
    path = folder / MANIFEST
    manifest = documents.read(path, FORMAT, VERSION, LARGEST_MANIFEST)
    files, cases = manifest.get("files"), manifest.get("cases")
    if not (isinstance(files, dict) and isinstance(cases, list)):
        raise CannotCheckError(f'cannot read {path}: it needs "files" and "cases"')
    for name in files:
        if Path(name).name != name or not name.endswith(SUFFIX) or not name.isprintable():
            raise CannotCheckError(f"cannot read {path}: {name!r} is not a file of a golden folder")
    for number, case in enumerate(cases, 1):
        if not (_is_case(case) and case["file"] in files):
            raise CannotCheckError(f"cannot read {path}: case {number} is malformed")
    return manifest


def _is_case(case: Any) -> bool:
    match case:
        case {"id": str(), "op": str(), "rule": str(), "file": str(), "outputs": dict(outputs)}:
            return all(map(_is_output, outputs.values()))
    return False


def _is_output(output: Any) -> bool:
    match output:
        case {"noise": noise} if not _is_noise(noise):
            return False
        case {"index_dim": dim} if type(dim) is not int or dim < 0:
            return False
        case {"dtype": str(dtype), "shape": [*shape]}:
            return dtype in dtypes.BY_NAME and all(type(each) is int for each in shape)
    return False


def _is_noise(noise: Any) -> bool:
    match noise:
        case {"systematic": float() | int(), "bias": float() | int()}:
            return True
    return False
