"""Queries about tensors and dtypes, which return Python values."""

from __future__ import annotations

from typing import Any

from refflow.core.dispatch.arguments import Data, Ints
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes, promotion
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.metadata import Size, memory_format
from refflow.ops.rules import dims
from refflow.ops.rules.result_meta import stride_order


@op()
def is_tensor(obj: Data) -> bool:
    """Returns whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


@op()
def is_floating_point(input: Tensor) -> bool:
    """Returns whether the dtype is a real floating one."""
    return input.is_floating_point()


@op()
def is_complex(input: Tensor) -> bool:
    """Returns whether the dtype is complex."""
    return input.is_complex()


@op()
def numel(input: Tensor) -> int:
    """Returns the number of elements."""
    return input.numel()


@op()
def broadcast_shapes(*shapes: Ints) -> Size:
    """Returns the shape that tensors of these shapes broadcast to."""
    return Size(dims.broadcast_shapes(*shapes))


@op()
def result_type(tensor: Tensor | Number, other: Tensor | Number) -> dtypes.dtype:
    """Returns the dtype of `tensor + other`."""
    return promotion.result_type(tensor, other)


@op()
def promote_types(type1: dtypes.dtype, type2: dtypes.dtype) -> dtypes.dtype:
    """Returns the dtype of the sum of two tensors with these dtypes, if neither is 0-d."""
    return promotion.promote_types(type1, type2)


@op()
def can_cast(from_: dtypes.dtype, to: dtypes.dtype) -> bool:
    """Returns whether an op may write a result of one dtype to a tensor of another."""
    return promotion.can_cast(from_, to)


@op()
def is_conj(input: Tensor) -> bool:
    """Returns whether the `conj` bit is set, so that the memory holds the conjugated values."""
    return input.is_conj()


@op()
def is_neg(input: Tensor) -> bool:
    """Returns whether the `neg` bit is set, so that the memory holds the negated values."""
    return input.is_neg()


@op()
def get_device(input: Tensor) -> int:
    """Returns the index of the tensor's GPU, or -1 if it is not on one."""
    return input.get_device()


@op(method=True)
def is_signed(input: Tensor) -> bool:
    """Returns whether the dtype has negative numbers."""
    return input.dtype.is_signed


@op(method=True)
def is_nonzero(input: Tensor) -> bool:
    """Returns whether the only element is not 0."""
    return bool(input)


@op(method=True)
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Returns whether the shapes are equal."""
    return input.shape == other.shape


@op("Tensor.")
def dim_order(self: Tensor, *, ambiguity_check: Any = False) -> tuple[int, ...]:
    """Returns the dims in memory order, outermost first.

    Dims of size 1, and strides that are equal or 0, make the order ambiguous. With
    `ambiguity_check` that raises an error, unless it is a list of memory formats of which the
    tensor has exactly one.
    """
    formats = [] if isinstance(ambiguity_check, bool) else ambiguity_check
    if not isinstance(formats, list) or not all(isinstance(f, memory_format) for f in formats):
        raise TypeError(f"ambiguity_check must be a bool or a list of formats, not {formats!r}")
    strides = self.stride()
    is_ambiguous = 1 in self.shape or 0 in strides or len(set(strides)) < self.ndim
    if ambiguity_check is not False and is_ambiguous and sum(map(self.is_contiguous, formats)) != 1:
        raise RuntimeError(
            f"shape {tuple(self.shape)} with strides {strides} fits several orders of the dims"
        )
    return tuple(reversed(stride_order(self.shape, [self._desc])))


@op()
def typename(obj: Data) -> str:
    """Returns a tensor's `type()`, or the qualified name of another object or of its class."""
    if isinstance(obj, Tensor):
        return str(obj.type())
    module = getattr(obj, "__module__", None)
    name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", type(obj).__qualname__)
    return str(name) if module in (None, "builtins") else f"{module}.{name}"
