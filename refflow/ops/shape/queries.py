"""Questions about tensors and dtypes, whose answers are not tensors."""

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
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


@op()
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a real floating one."""
    return input.is_floating_point()


@op()
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex."""
    return input.is_complex()


@op()
def numel(input: Tensor) -> int:
    """The number of elements."""
    return input.numel()


@op()
def broadcast_shapes(*shapes: Ints) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    return Size(dims.broadcast_shapes(*shapes))


@op()
def result_type(tensor: Tensor | Number, other: Tensor | Number) -> dtypes.dtype:
    """The dtype of `tensor + other`."""
    return promotion.result_type(tensor, other)


@op()
def promote_types(type1: dtypes.dtype, type2: dtypes.dtype) -> dtypes.dtype:
    """The dtype of the sum of two tensors that have these dtypes, and dims."""
    return promotion.promote_types(type1, type2)


@op()
def can_cast(from_: dtypes.dtype, to: dtypes.dtype) -> bool:
    """Whether an op may write a result of one dtype to a tensor of another."""
    return promotion.can_cast(from_, to)


@op()
def is_conj(input: Tensor) -> bool:
    """Whether its memory holds the conjugates of its values."""
    return input.is_conj()


@op()
def is_neg(input: Tensor) -> bool:
    """Whether its memory holds its values negated."""
    return input.is_neg()


@op()
def get_device(input: Tensor) -> int:
    """The index of its GPU, or -1."""
    return input.get_device()


@op(method=True)
def is_signed(input: Tensor) -> bool:
    """Whether the dtype has negative numbers."""
    return input.dtype.is_signed


@op(method=True)
def is_nonzero(input: Tensor) -> bool:
    """Whether the only element is not 0."""
    return bool(input)


@op(method=True)
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes are equal."""
    return input.shape == other.shape


@op("Tensor.")
def dim_order(self: Tensor, *, ambiguity_check: Any = False) -> tuple[int, ...]:
    """The dims as they nest in memory, outermost first.

    Dims of size 1, and strides that are equal or 0, leave the order open. With `ambiguity_check`
    that is an error, unless it is a list of memory formats of which the tensor has just one.
    """
    formats = [] if isinstance(ambiguity_check, bool) else ambiguity_check
    if not isinstance(formats, list) or not all(isinstance(f, memory_format) for f in formats):
        raise TypeError(f"ambiguity_check must be a bool or a list of formats, not {formats!r}")
    strides = self.stride()
    is_open = 1 in self.shape or 0 in strides or len(set(strides)) < self.ndim
    if ambiguity_check is not False and is_open and sum(map(self.is_contiguous, formats)) != 1:
        raise RuntimeError(
            f"shape {tuple(self.shape)} with strides {strides} fits several orders of the dims"
        )
    return tuple(reversed(stride_order(self.shape, [self._meta])))


@op()
def typename(obj: Data) -> str:
    """A tensor's `type()`. For anything else, its dotted name or else that of its class."""
    if isinstance(obj, Tensor):
        return str(obj.type())
    module = getattr(obj, "__module__", None)
    name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", type(obj).__qualname__)
    return str(name) if module in (None, "builtins") else f"{module}.{name}"
