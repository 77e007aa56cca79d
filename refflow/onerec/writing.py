"""Writes OneRec files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.onerec.examples import encode_example
from refflow.onerec.frames import encode_frame


class OneRecWriter:
    """Creates or overwrites a OneRec file. Use it in a `with` block, or call `close`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(os.fspath(path), "wb")  # noqa: SIM115 (`close` closes it)

    def write(self, features: Mapping[str, Any]) -> None:
        """Appends a record of tensors, arrays, numbers, strings or bytes, or lists of those.

        Python ints are stored as int64, and Python floats as float64.
        """
        if not isinstance(features, Mapping) or not all(isinstance(x, str) for x in features):
            raise TypeError(
                f"write(): features must be a mapping with string keys, not {features!r}"
            )
        self._file.write(encode_frame(encode_example({k: _array(x) for k, x in features.items()})))

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _array(value: Any) -> Array:
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    array = np.asarray(value)
    # NumPy's string dtypes would drop trailing NUL characters.
    return np.array(value, object) if array.dtype.kind in "US" else array
