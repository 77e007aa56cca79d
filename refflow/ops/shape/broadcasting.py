"""Views that broadcast a tensor or give it more dims."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import view as view_primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.ops.rules.dims import (
    at_least_1d,
    broadcast_shapes,
    broadcasts_to,
    parse_varargs,
    reduced_shape,
    wrap_dims,
)
from refflow.ops.rules.result_meta import CONTIGUOUS, broadcast_strides


@op("Tensor.")
def expand(self: Tensor, *size: Ints) -> Tensor:
    """Broadcasts to a larger shape as a view, with stride 0 along each expanded dim.

    A size of -1 keeps the dim as it is.

    >>> x = refflow.tensor([1, 2, 3]).expand(2, 3)
    >>> x.shape, x.stride()
    (refflow.Size([2, 3]), (0, 1))
    """
    wanted = parse_varargs(size)
    shape, own = wanted, self._desc.shape
    if -1 in wanted and len(wanted) >= len(own):
        padded = (-1,) * (len(wanted) - len(own)) + own
        shape = tuple([padded[dim] if n == -1 else n for dim, n in enumerate(wanted)])
    if not broadcasts_to(own, shape):
        raise RuntimeError(f"shape {tuple(self.shape)} cannot be expanded to size {wanted}")
    return _expand(self, shape=shape)


@view_primitive(x=lambda grad: grad)
def _expand(x: TensorMeta, *, shape: Shape) -> TensorMeta:
    strides = list(broadcast_strides(x, shape))
    for dim in range(len(shape) - x.ndim - 1 if x.ndim else -1, -1, -1):
        if shape[dim] == 1:  # In PyTorch, a new dim of size 1 takes its stride from the next one.
            strides[dim] = shape[dim + 1] * strides[dim + 1]
    return x.restrided(shape, strides)


@op("Tensor.")
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """Broadcasts this tensor to the shape of `other`, as a view."""
    return self.expand(other.shape)


@op(method=True)
def broadcast_to(input: Tensor, *size: Ints) -> Tensor:
    """Broadcasts `input` to a shape, as a view. This is NumPy's name for `expand`."""
    return input.expand(*size)


def parse_tensor_varargs(tensors: Sequence[Tensor | Sequence[Tensor]]) -> list[Tensor]:
    """Returns the tensors of a call that is written either `f(a, b)` or `f([a, b])`."""
    return [x for each in tensors for x in ([each] if isinstance(each, Tensor) else each)]


def _map_tensors(
    tensors: Sequence[Tensor | Sequence[Tensor]], grow: Callable[[Tensor], Tensor]
) -> Any:
    grown = tuple(map(grow, parse_tensor_varargs(tensors)))
    return grown[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else grown


@op()
def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Views each tensor with at least one dim. Several tensors give a tuple."""
    return _map_tensors(tensors, at_least_1d)


@op()
def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Views each tensor with at least two dims. A vector becomes a row."""
    return _map_tensors(tensors, lambda x: x if x.ndim > 1 else at_least_1d(x).unsqueeze(0))


@op()
def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Views each tensor with at least three dims: (N,) as (1, N, 1), and (M, N) as (M, N, 1)."""
    return _map_tensors(tensors, lambda x: x if x.ndim > 2 else atleast_2d(x).unsqueeze(-1))


@op()
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Expands every tensor to the shape that they all broadcast to."""
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else x.expand(shape) for x in tensors)


@op()
def broadcast_like(
    x: Tensor, like_tensor: Tensor, broadcast_axes: Sequence[int] | None = None
) -> Tensor:
    """Copies `x`, broadcast to the shape of `like_tensor`. This op comes from OneFlow.

    With `broadcast_axes`, `x` has that shape except for those dims, which are missing or have size
    1. `like_tensor` gets no gradient.
    """
    if broadcast_axes is not None:
        axes = wrap_dims(broadcast_axes, like_tensor)
        shapes = [reduced_shape(like_tensor.shape, axes, keepdim) for keepdim in (True, False)]
        if x.shape not in shapes:
            raise RuntimeError(
                f"x must have shape {shapes[0]} or {shapes[1]} for broadcast_axes "
                f"{tuple(broadcast_axes)}, not {tuple(x.shape)}"
            )
        x = x.reshape(shapes[0])
    return x.expand(like_tensor.shape).clone(memory_format=CONTIGUOUS)
