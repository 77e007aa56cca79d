"""The helpers that PyTorch publishes as `distributions.utils`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

import refflow as rf
from refflow.autograd.grad_mode import enable_grad
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import finfo

__all__ = [
    "broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits",
    "tril_matrix_to_vec", "vec_to_tril_matrix",
]  # fmt: skip

euler_constant = 0.5772156649015329
T = TypeVar("T")


class lazy_property(Generic[T]):
    """An attribute computed on first use. It records gradients even under `no_grad`, since a
    later use may want them.
    """

    def __init__(self, wrapped: Callable[[Any], T]) -> None:
        self.wrapped = wrapped
        self.__doc__ = wrapped.__doc__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> Self | T:
        if instance is None:
            return self
        with enable_grad():
            vars(instance)[self.wrapped.__name__] = value = self.wrapped(instance)
        return value


def broadcast_all(*values: Tensor | float) -> tuple[Tensor, ...]:
    """Broadcasts tensors and numbers to one shape.

    Numbers take the device of the first tensor, and also its dtype unless that would truncate them.
    """
    model = next((each for each in values if isinstance(each, Tensor)), None)

    def as_tensor(value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if not isinstance(value, int | float):
            raise ValueError(f"expected a tensor or a number, but got {type(value).__name__}")
        if model is None:
            return rf.tensor(value, dtype=get_default_dtype())
        fits = model.is_floating_point() or float(value).is_integer()
        return rf.tensor(value, dtype=model.dtype if fits else None, device=model.device)

    tensors = tuple(map(as_tensor, values))
    agree = len({each.shape for each in tensors}) < 2
    return tensors if agree else tuple(rf.broadcast_tensors(*tensors))


def clamp_probs(probs: Tensor) -> Tensor:
    """Keeps probabilities an `eps` away from 0 and 1, so that their logits are finite."""
    margin = finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """Returns the sigmoid of log-odds if `is_binary`, and otherwise the softmax over
    the last dim.
    """
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """Returns the log-odds of the clamped `probs` if `is_binary`, and otherwise their logarithm."""
    return clamp_probs(probs).logit() if is_binary else clamp_probs(probs).log()


def _triangle(order: int, diag: int, like: Tensor) -> Tensor:
    """Returns the flat indices of the elements on and below a diagonal."""
    rows, columns = rf.tril_indices(order, order, diag, device=like.device)
    return rows * order + columns


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """Returns the elements on and below the diagonal `diag`, row by row."""
    order = mat.shape[-1]
    if not -order <= diag < order:
        raise ValueError(f"a matrix of order {order} has no diagonal {diag}")
    return mat.flatten(-2).index_select(-1, _triangle(order, diag, mat))


def triangle_order(length: int, diag: int) -> int:
    """Returns the order of the matrix with `length` elements on and below the diagonal `diag`."""
    # This is twice the part of the triangle outside the matrix.
    cut_off = 2 * diag * (diag + 1) if diag > 0 else 0
    side = (math.isqrt(8 * length + 4 * cut_off + 1) - 1) // 2
    if side * (side + 1) != 2 * length + cut_off:
        raise ValueError(f"{length} elements do not fill a triangle up to the diagonal {diag}")
    return side - diag


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros above the diagonal."""
    order = triangle_order(vec.shape[-1], diag)
    blank = vec.new_zeros((*vec.shape[:-1], order * order))
    filled = blank.index_copy(-1, _triangle(order, diag, vec), vec)
    return filled.unflatten(-1, (order, order))


def _fold_rightmost(value: Tensor, dims: int, fold: Callable[..., Tensor]) -> Tensor:
    return fold(value.flatten(-dims), -1) if dims else value


_sum_rightmost = functools.partial(_fold_rightmost, fold=rf.sum)
_all_rightmost = functools.partial(_fold_rightmost, fold=rf.all)
