"""Casting operands to the dtype that an op computes in, and rejecting unsupported dtypes."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from refflow._compiled.system import store_float
from refflow.core.dispatch.backend import current_backend
from refflow.core.dispatch.queues import CONSTANT
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes, scalars
from refflow.core.tensor.base import TensorBase
from refflow.core.tensor.dtypes import Category, Number
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.promotion import common_dtype, floating
from refflow.core.tensor.symbolic import SymbolicNumber, example_value

Operand = Tensor | Number

BOOLS = (Category.BOOL,)
INTEGERS = (Category.INTEGER,)
FLOATS = (Category.FLOATING,)
COMPLEX = (Category.COMPLEX,)
REALS = BOOLS + INTEGERS + FLOATS
EVERY_CATEGORY = tuple(Category)

_SCALAR_METAS = {dtype: dense((), dtype) for dtype in dtypes.BY_NAME.values()}
_EXACT = 2**53  # Up to here, an integer passes through a Python float unchanged.


def require(dtype: dtypes.dtype, categories: tuple[Category, ...], name: str = "input") -> None:
    if categories is not EVERY_CATEGORY and dtype.category not in categories:
        raise NotImplementedError(f"not implemented for {name} of dtype {dtype.name}")


def same_dtype(**tensors: Tensor | None) -> None:
    """Raises unless all the tensors have the same dtype, for the ops that do not promote."""
    common = None
    for x in tensors.values():
        if x is not None and x._desc.dtype is not common:
            if common is not None:
                found = [
                    f"{name} is {x.dtype.name}" for name, x in tensors.items() if x is not None
                ]
                raise RuntimeError(f"expected the same dtype, but {', '.join(found)}")
            common = x._desc.dtype


def require_real(x: Tensor) -> Tensor:
    if x.is_complex():
        raise RuntimeError(f"input must be real, not {x.dtype.name}")
    return x


def require_ranked(x: Tensor) -> Tensor:
    """Rejects bools and complex numbers, as ops such as `argmax` and `topk` do."""
    if x.dtype.category not in INTEGERS + FLOATS:
        raise RuntimeError(f"input must be integer or floating, not {x.dtype.name}")
    return x


def require_mask(mask: Tensor) -> None:
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"mask must be a bool tensor, not {mask.dtype.name}")


def dtype_extremes(dtype: dtypes.dtype) -> tuple[Number, Number]:
    """Returns the lowest and highest values of a real dtype. For floats they are the infinities."""
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return _integer_limits(dtype) if dtype.category is Category.INTEGER else (False, True)


@cache
def _integer_limits(dtype: dtypes.dtype) -> tuple[int, int]:
    return dtypes.iinfo(dtype).min, dtypes.iinfo(dtype).max


def constant(number: Number, dtype: dtypes.dtype) -> Tensor:
    """Makes a 0-d tensor of a number. Integers wrap around and floats overflow, as in a cast."""
    if type(number) is not float and type(number) is not int and isinstance(number, SymbolicNumber):
        return number.as_tensor(dtype)
    made = current_backend().allocate_on_host(_SCALAR_METAS[dtype])
    made._storage.mark = CONSTANT
    is_exact = type(number) is float or (isinstance(number, int) and -_EXACT <= number <= _EXACT)
    if is_exact and made._desc.dtype.is_floating_point and made._desc.itemsize >= 4:
        store_float(made._storage.address, made._desc.itemsize, number)  # type: ignore[arg-type]
        return made
    if type(number) is complex and dtype.is_complex and made._desc.itemsize >= 8:
        part = made._desc.itemsize // 2
        store_float(made._storage.address, part, number.real)
        store_float(made._storage.address + part, part, number.imag)
        return made
    write = scalars.WRITERS.get(dtype)
    if write is not None and is_exact:
        try:
            write(made._storage.bytes, 0, number)
        except (struct.error, OverflowError):  # It is out of range, or a float for an integer.
            pass
        else:
            return made
    with np.errstate(all="ignore"):
        arrays.write(made, number)
    return made


def checked_constant(number: Number, dtype: dtypes.dtype, name: str = "value") -> Tensor:
    """Makes a 0-d tensor of a number, and raises if the dtype cannot hold it."""
    if overflows(number, dtype):
        raise RuntimeError(f"{name} {number} cannot be converted to {dtype.name} without overflow")
    return constant(number, dtype)


def overflows(number: Number, dtype: dtypes.dtype) -> bool:
    if type(number) is not float and type(number) is not int:
        number = example_value(number)
    if dtype is dtypes.bool or (not isinstance(number, complex) and 0 <= number <= 127):
        return False
    if number.imag and not dtype.is_complex:
        return True
    if dtype.is_inexact:
        limit = dtypes.FLOAT_LIMITS[dtype.to_real()][2]
        return bool(limit < abs(number.real) < math.inf or limit < abs(number.imag) < math.inf)
    lowest, highest = _integer_limits(dtype)
    wraps = isinstance(number, int) and not dtype.is_signed  # -1 is accepted as 255.
    return not (-highest if wraps else lowest) <= number.real <= highest


def to_dtype(operand: Operand, dtype: dtypes.dtype) -> Tensor:
    if not isinstance(operand, TensorBase):
        return constant(operand, dtype)
    tensor = operand
    return operand if tensor._desc.dtype is dtype else operand.to(dtype)


def widened(x: Tensor) -> Tensor:
    """Casts 16-bit floats to float32, so that a formula of several steps rounds only once."""
    return to_dtype(x, dtypes.accumulator(x.dtype))


def _dtype_of(x: TensorBase) -> dtypes.dtype:
    return x._desc.dtype


def _as_dtype(operands: tuple[Any, ...], dtype: dtypes.dtype) -> Sequence[Tensor]:
    for operand in operands:
        if not isinstance(operand, TensorBase) or _dtype_of(operand) is not dtype:
            return [to_dtype(each, dtype) for each in operands]
    return operands


def promoted(*operands: Operand, accept: tuple[Category, ...] = EVERY_CATEGORY) -> Sequence[Tensor]:
    """Casts the operands to their common dtype, whose category must be in `accept`."""
    dtype = common_dtype(operands)
    require(dtype, accept)
    return _as_dtype(operands, dtype)


def as_floating(x: Tensor, accept: tuple[Category, ...] = EVERY_CATEGORY) -> Tensor:
    """Casts integers and bools to the default float, for a function with fractional results."""
    require(x._desc.dtype, accept)
    return x if x._desc.dtype.is_inexact else x.to(floating(x.dtype))


def promoted_floating(
    *operands: Operand, accept: tuple[Category, ...] = EVERY_CATEGORY
) -> Sequence[Tensor]:
    """Promotes the operands as `promoted` does, but never to an integer or bool dtype."""
    dtype = common_dtype(operands)
    require(dtype, accept)
    return _as_dtype(operands, floating(dtype))


def require_wide(dtype: dtypes.dtype) -> None:
    """Rejects complex numbers and 16-bit floats, which most special functions do not support."""
    require(dtype, REALS if dtypes.accumulator(dtype) is dtype else ())


def as_wide_floating(x: Tensor) -> Tensor:
    """Casts as `as_floating` does, for a function that needs float32 or float64."""
    require_wide(floating(x.dtype))
    return as_floating(x)


def scaling_operands(input: Operand, other: Operand, dtype: dtypes.dtype) -> list[Tensor]:
    """Casts the operands of a product or a quotient.

    A number that scales a 16-bit tensor keeps float32's precision, unlike one that is added.
    """
    wide = dtype if dtype is dtypes.float32 else dtypes.accumulator(dtype)
    if wide is dtype:
        return [to_dtype(input, dtype), to_dtype(other, dtype)]
    other_is_number = not isinstance(other, Tensor) or (not other.ndim and other.dtype is not dtype)
    return [
        to_dtype(input, dtype if isinstance(input, Tensor) else wide),
        to_dtype(other, wide if other_is_number else dtype),
    ]
