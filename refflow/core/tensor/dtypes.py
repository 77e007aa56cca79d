"""Element types and their limits."""

from __future__ import annotations

import builtins
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from refflow.core import messages


class Category(IntEnum):
    """Type promotion can move a result to a higher category, but never to a lower one."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3


class dtype:
    """The type of a tensor's elements. There is one instance of each, so compare with `is`."""

    def __init__(self, name: str, category: Category, itemsize: int) -> None:
        self.name = name
        self.category = category
        self.itemsize = itemsize
        self.is_floating_point = category is Category.FLOATING
        self.is_complex = category is Category.COMPLEX
        self.is_inexact = category >= Category.FLOATING
        # A narrow float is a storage format of one byte, which never takes part in promotion.
        self.is_narrow = self.is_floating_point and itemsize == 1
        self.is_signed = not name.startswith(("bool", "uint", "float8_e8m0"))
        self.in_numpy = not self.is_narrow and name not in ("bfloat16", "complex32")
        self.code = len(BY_NAME)  # The C kernels identify the dtype by this number.
        self._numpy = np.dtype(name) if self.in_numpy else None
        BY_NAME[name] = self

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype with the same bit pattern."""
        if self._numpy is None:
            import ml_dtypes  # It is slow to import, so it is loaded on first use.

            # ml_dtypes has no packed type, so a pair of float4 values is held as a raw byte.
            is_packed = self is float4_e2m1fn_x2
            self._numpy = np.dtype(np.uint8 if is_packed else getattr(ml_dtypes, self.name))
        return self._numpy

    def to_real(self) -> dtype:
        return BY_NAME[f"float{4 * self.itemsize}"] if self.is_complex else self

    def to_complex(self) -> dtype:
        if not self.is_inexact or self.is_narrow:
            raise RuntimeError(f"{self} has no complex counterpart")
        if self is bfloat16:
            return complex64
        return self if self.is_complex else BY_NAME[f"complex{16 * self.itemsize}"]

    def __repr__(self) -> str:
        return f"{messages.package}.{self.name}"

    def __reduce__(self) -> str:
        return self.name


BY_NAME: dict[str, dtype] = {}

bool = dtype("bool", Category.BOOL, 1)
uint8 = dtype("uint8", Category.INTEGER, 1)
uint16 = dtype("uint16", Category.INTEGER, 2)
uint32 = dtype("uint32", Category.INTEGER, 4)
uint64 = dtype("uint64", Category.INTEGER, 8)
int8 = dtype("int8", Category.INTEGER, 1)
int16 = dtype("int16", Category.INTEGER, 2)
int32 = dtype("int32", Category.INTEGER, 4)
int64 = dtype("int64", Category.INTEGER, 8)
float16 = dtype("float16", Category.FLOATING, 2)
bfloat16 = dtype("bfloat16", Category.FLOATING, 2)
float32 = dtype("float32", Category.FLOATING, 4)
float64 = dtype("float64", Category.FLOATING, 8)
complex32 = dtype("complex32", Category.COMPLEX, 4)
complex64 = dtype("complex64", Category.COMPLEX, 8)
complex128 = dtype("complex128", Category.COMPLEX, 16)

# In these names, "e" and "m" count the bits of the exponent and the mantissa. "fn" means that there
# are no infinities, "uz" that there is no negative zero, and "u" that there is no sign.
float8_e4m3fn = dtype("float8_e4m3fn", Category.FLOATING, 1)
float8_e4m3fnuz = dtype("float8_e4m3fnuz", Category.FLOATING, 1)
float8_e5m2 = dtype("float8_e5m2", Category.FLOATING, 1)
float8_e5m2fnuz = dtype("float8_e5m2fnuz", Category.FLOATING, 1)
float8_e8m0fnu = dtype("float8_e8m0fnu", Category.FLOATING, 1)
float4_e2m1fn_x2 = dtype("float4_e2m1fn_x2", Category.FLOATING, 1)  # Each byte holds two values.

FLOAT8 = (float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e8m0fnu)

# The names of the casting methods, as in `x.long()`.
BY_METHOD = {
    "bool": bool,
    "byte": uint8,
    "char": int8,
    "short": int16,
    "int": int32,
    "long": int64,
    "half": float16,
    "bfloat16": bfloat16,
    "float": float32,
    "double": float64,
    "chalf": complex32,
    "cfloat": complex64,
    "cdouble": complex128,
}


@cache
def of_numpy(source: np.dtype[Any]) -> dtype:
    if source.name not in BY_NAME:
        raise TypeError(f"NumPy's {source} has no tensor dtype; these do: {', '.join(BY_NAME)}")
    return BY_NAME[source.name]


OF_PYTHON: dict[Any, dtype] = {builtins.bool: bool, int: int64, float: float64, complex: complex128}
"""The dtypes that Python's number types stand for when they are passed as `dtype`."""


_ACCUMULATORS = {float16: float32, bfloat16: float32, complex32: complex64}
_ACCUMULATORS |= dict.fromkeys(FLOAT8, float32)


def accumulator(stored: dtype) -> dtype:
    """Returns the dtype for arithmetic on `stored`, which is float32 for 8- and 16-bit floats."""
    return _ACCUMULATORS.get(stored, stored)


def widest(stored: dtype) -> dtype:
    """Returns float64 for floats and complex128 for complex dtypes. Integers are unchanged."""
    return {Category.FLOATING: float64, Category.COMPLEX: complex128}.get(stored.category, stored)


def _named_by(caller: str, given: object) -> dtype:
    found = OF_PYTHON.get(given) if isinstance(given, type) else given
    if not isinstance(found, dtype):
        raise TypeError(f"{caller}(): type must be a dtype, not {type(given).__name__}")
    return found


class finfo:
    """The limits of a floating dtype, or of each part of a complex one."""

    max: float

    def __init__(self, type: dtype | None = None) -> None:
        from refflow.core.state import get_default_dtype

        real = (get_default_dtype() if type is None else _named_by("finfo", type)).to_real()
        if real is float4_e2m1fn_x2:
            raise TypeError(f"finfo(): {type} packs two numbers into each element")
        if real not in FLOAT_LIMITS:
            raise TypeError(f"finfo(): {type} is not a floating dtype; use iinfo")
        self.bits, self.eps, self.max, self.tiny, digits = FLOAT_LIMITS[real]
        self.dtype = real.name
        self.min, self.smallest_normal = -self.max if real.is_signed else self.tiny, self.tiny
        self.resolution = float(f"1e-{digits}")

    def __repr__(self) -> str:
        names = ("resolution", "min", "max", "eps", "smallest_normal", "tiny")
        limits = ", ".join(f"{name}={getattr(self, name):g}" for name in names)
        return f"finfo({limits}, dtype={self.dtype})"


Limits = tuple[int, float, float, float, int]
"""The number of bits, eps, the largest number, the smallest normal number and the decimal digits.
"""


def _ieee(bits: int, fraction_bits: int, top_exponent: int, digits: int) -> Limits:
    eps = 2.0**-fraction_bits
    return bits, eps, (2 - eps) * 2.0**top_exponent, 2.0 ** (1 - top_exponent), digits


FLOAT_LIMITS = {
    float16: _ieee(16, 10, 15, 3),
    bfloat16: _ieee(16, 7, 127, 2),
    float32: _ieee(32, 23, 127, 6),
    float64: _ieee(64, 52, 1023, 15),
    float8_e4m3fn: (8, 2.0**-3, 448.0, 2.0**-6, 0),
    float8_e4m3fnuz: (8, 2.0**-3, 240.0, 2.0**-7, 0),
    float8_e5m2: _ieee(8, 2, 15, 0),
    float8_e5m2fnuz: (8, 2.0**-2, 57344.0, 2.0**-15, 0),
    float8_e8m0fnu: (8, 1.0, 2.0**127, 2.0**-127, 0),
}


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: dtype) -> None:
        type = _named_by("iinfo", type)
        if type.category is not Category.INTEGER:
            raise TypeError(f"iinfo(): {type} is not an integer dtype")
        self.dtype = type.name
        self.bits = 8 * type.itemsize
        self.min: int = -(1 << self.bits - 1) if type.is_signed else 0
        self.max: int = self.min + (1 << self.bits) - 1

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


Number = builtins.bool | int | float | complex
