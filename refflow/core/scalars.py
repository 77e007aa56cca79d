"""Single numbers into and out of memory, without NumPy, which takes ten times as long."""

from __future__ import annotations

import struct

from refflow.core import dtypes

CODES = {
    dtypes.bool: "?",
    dtypes.uint8: "B",
    dtypes.int32: "i",
    dtypes.int64: "q",
    dtypes.float32: "f",
    dtypes.float64: "d",
}
"""The `struct` module's letter for each of the usual dtypes."""

READERS = {dtype: struct.Struct(code).unpack_from for dtype, code in CODES.items()}
WRITERS = {dtype: struct.Struct(code).pack_into for dtype, code in CODES.items()}
