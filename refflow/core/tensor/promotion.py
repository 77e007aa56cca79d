"""Type promotion: the dtype of an op on a mixture of tensors and Python numbers."""

from __future__ import annotations

from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from refflow.core.state import get_default_dtype
from refflow.core.tensor import dtypes
from refflow.core.tensor.base import TensorBase
from refflow.core.tensor.dtypes import Category, Number, dtype
from refflow.core.tensor.symbolic import example_value

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor

_WIDE_UNSIGNED = {dtypes.uint16, dtypes.uint32, dtypes.uint64}


_rank = attrgetter("category", "itemsize")


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """Returns the smallest dtype that holds both. Any float counts as holding any integer."""
    return type1 if type1 is type2 else _promote_different(type1, type2)


@cache
def _promote_different(type1: dtype, type2: dtype) -> dtype:
    low, high = sorted((type1, type2), key=_rank)
    is_unsigned = {low, high} & _WIDE_UNSIGNED and not high.is_floating_point
    if is_unsigned or low.is_narrow or high.is_narrow:
        raise RuntimeError(f"there is no promotion of {type1} with {type2}; cast one of them")
    if high.is_complex and low.is_inexact:
        return promote_types(low.to_real(), high.to_real()).to_complex()
    if (low.category, low.itemsize) == (high.category, high.itemsize):  # Neither holds the other.
        return dtypes.float32 if high.is_floating_point else dtypes.int16
    return high


def dtype_of_number(number: Number) -> dtype:
    if type(number) is float:
        return get_default_dtype()
    if type(number) is not int and type(number) is not complex:
        number = example_value(number)
    if isinstance(number, bool):
        return dtypes.bool
    if isinstance(number, int):
        return dtypes.int64
    return get_default_dtype().to_complex() if isinstance(number, complex) else get_default_dtype()


def result_type(*operands: Tensor | Number) -> dtype:
    """Returns the dtype in which an op on these operands computes.

    Tensors with dims take priority over 0-d tensors, which take priority over Python numbers. An
    operand of lower priority matters only if it is of a higher category: an int8 tensor plus 1000
    is int8, but plus 1.0 it is float32.
    """
    return common_dtype(operands)


def common_dtype(operands: tuple[Tensor | Number, ...]) -> dtype:
    """Implements `result_type` for a tuple of operands."""
    first = operands[0]
    # In the common case the other operands match the first tensor's dtype, or are plain numbers.
    if isinstance(first, TensorBase):
        tensor = first
        found = tensor._desc.dtype
        for operand in operands:
            if isinstance(operand, TensorBase):
                tensor = operand
                if tensor._desc.dtype is not found:
                    break
            elif type(operand) is int:
                if found is dtypes.bool:
                    break
            elif not (type(operand) is float and found.is_inexact):
                break
        else:
            return found
    numbers: Any = None
    zero_d: Any = None
    shaped: Any = None
    for operand in operands:
        if not isinstance(operand, TensorBase):
            numbers = _joined(numbers, dtype_of_number(operand))
            continue
        tensor = operand
        if tensor._desc.ndim:
            shaped = _joined(shaped, tensor._desc.dtype)
        else:
            zero_d = _joined(zero_d, tensor._desc.dtype)
    return _outranked(_outranked(numbers, zero_d), shaped)  # type: ignore[return-value]


def _joined(so_far: dtype | None, other: dtype) -> dtype:
    return other if so_far is None else promote_types(so_far, other)


def _outranked(weak: dtype | None, strong: dtype | None) -> dtype | None:
    if weak is None or strong is None:
        return strong if weak is None else weak
    if weak.category <= strong.category:
        return strong
    if weak.is_narrow:
        return promote_types(strong, weak)
    return strong.to_complex() if strong.is_floating_point else weak


def can_cast(from_: dtype, to: dtype) -> bool:
    """Whether a result of dtype `from_` may be written to a tensor of dtype `to`.

    The category of `to` (bool, integer, floating or complex) must be at least as high.
    """
    return from_.category <= to.category


def floating(source: dtype) -> dtype:
    """Returns the dtype of a fractional result, such as a sine. Integers give the default float."""
    return source if source.category >= Category.FLOATING else get_default_dtype()
