"""A few services for which compiled code has a quicker way. `system.pyx` is that way."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, TypeVar

Instance = TypeVar("Instance")


def thread_id() -> int:
    """A number that no other thread has or has had, or 0 if that is not known."""
    return 0


def new_instance(base: Any, cls: type[Instance]) -> Instance:
    """An instance of `cls`, made as its base class makes one, without `__init__`."""
    made: Instance = base.__new__(cls)
    return made


_function_at = cache(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64))


def call_address(function: int, argument: int, is_brief: bool) -> int:
    """Calls `int function(int64_t)` in C. Other threads run meanwhile, unless it `is_brief`."""
    return int(_function_at(function)(argument))


def store_float(address: int, itemsize: int, number: float) -> None:
    """Writes a float32 or a float64 to memory."""
    (ctypes.c_float if itemsize == 4 else ctypes.c_double).from_address(address).value = number
