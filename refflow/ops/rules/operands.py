"""Bringing operands to the dtype that an op computes in, and refusing those that it cannot."""

from __future__ import annotations

import math

import numpy as np

from refflow.core import arrays, dtypes
from refflow.core.capturing import CONSTANT
from refflow.core.dtypes import Category, Number
from refflow.core.promotion import floating, result_type
from refflow.core.tensor import Tensor, from_array

Operand = Tensor | Number

BOOLS = (Category.BOOL,)
INTEGERS = (Category.INTEGER,)
FLOATS = (Category.FLOATING,)
COMPLEX = (Category.COMPLEX,)
REALS = BOOLS + INTEGERS + FLOATS


def require(dtype: dtypes.dtype, categories: tuple[Category, ...], name: str = "input") -> None:
    if dtype.category not in categories:
        raise NotImplementedError(f"not implemented for {name} of dtype {dtype.name}")


def same_dtype(**tensors: Tensor | None) -> None:
    """For the ops that do not promote."""
    found = {name: x.dtype.name for name, x in tensors.items() if x is not None}
    if len(set(found.values())) > 1:
        listed = ", ".join(f"{name} is {dtype}" for name, dtype in found.items())
        raise RuntimeError(f"expected the same dtype, but {listed}")


def require_real(x: Tensor) -> Tensor:
    if x.is_complex():
        raise RuntimeError(f"input must be real, not {x.dtype.name}")
    return x


def require_ranked(x: Tensor) -> Tensor:
    """For the ops that find the largest by its index. They take neither bools nor complex."""
    if x.dtype.category not in INTEGERS + FLOATS:
        raise RuntimeError(f"input must be integer or floating, not {x.dtype.name}")
    return x


def require_mask(mask: Tensor) -> None:
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"mask must be a bool tensor, not {mask.dtype.name}")


def ends(dtype: dtypes.dtype) -> tuple[Number, Number]:
    """The lowest and the highest value of a real dtype, which for floats are the infinities."""
    if dtype.category is Category.INTEGER:
        return dtypes.iinfo(dtype).min, dtypes.iinfo(dtype).max
    return (-math.inf, math.inf) if dtype.is_floating_point else (False, True)


def constant(number: Number, dtype: dtypes.dtype) -> Tensor:
    """A number as a 0-d tensor. Integers wrap around and floats overflow, as in a cast."""
    with np.errstate(all="ignore"):
        made = from_array(arrays.cast(np.asarray(number), dtype))
    made._storage.mark = CONSTANT
    return made


def fitting(number: Number, dtype: dtypes.dtype, name: str = "value") -> Tensor:
    """As `constant`, for the ops that refuse a number which the dtype cannot hold."""
    if overflows(number, dtype):
        raise RuntimeError(f"{name} {number} cannot be converted to {dtype.name} without overflow")
    return constant(number, dtype)


def overflows(number: Number, dtype: dtypes.dtype) -> bool:
    if dtype is dtypes.bool:
        return False
    if number.imag and not dtype.is_complex:
        return True
    if dtype.is_inexact:
        limit = dtypes.finfo(dtype).max
        return any(limit < abs(part) < math.inf for part in (number.real, number.imag))
    limits = dtypes.iinfo(dtype)
    wraps = isinstance(number, int) and not dtype.is_signed  # -1 is a way to write 255
    return not (-limits.max if wraps else limits.min) <= number.real <= limits.max


def to_dtype(operand: Operand, dtype: dtypes.dtype) -> Tensor:
    return operand.to(dtype) if isinstance(operand, Tensor) else constant(operand, dtype)


def widened(x: Tensor) -> Tensor:
    """16-bit floats as float32, so that a formula of several steps rounds to 16 bits only once."""
    return x.to(dtypes.accumulator(x.dtype))


def promoted(*operands: Operand, accept: tuple[Category, ...] = tuple(Category)) -> list[Tensor]:
    """The operands as tensors of their common dtype, which must be of a category in `accept`."""
    dtype = result_type(*operands)
    require(dtype, accept)
    return [to_dtype(operand, dtype) for operand in operands]


def as_floating(x: Tensor, accept: tuple[Category, ...] = tuple(Category)) -> Tensor:
    """The operand of a function whose values are not whole."""
    require(x.dtype, accept)
    return x.to(floating(x.dtype))


def promoted_floating(
    *operands: Operand, accept: tuple[Category, ...] = tuple(Category)
) -> list[Tensor]:
    """As `promoted`, for a function whose values are not whole."""
    dtype = result_type(*operands)
    require(dtype, accept)
    return [to_dtype(operand, floating(dtype)) for operand in operands]


def require_wide(dtype: dtypes.dtype) -> None:
    """Most special functions exist for neither complex numbers nor 16-bit floats."""
    require(dtype, REALS if dtypes.accumulator(dtype) is dtype else ())


def as_wide_floating(x: Tensor) -> Tensor:
    """`as_floating`, for a function that needs float32 or float64."""
    require_wide(floating(x.dtype))
    return as_floating(x)
