"""Other names for views and reshapes, and ops that bring several tensors to one shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refflow.core import dtypes
from refflow.core.op import op
from refflow.core.tensor import Tensor, from_array
from refflow.ops.joining import stack
from refflow.ops.rules.dims import (
    at_least_1d,
    broadcast_shapes,
    reduced_shape,
    replaced,
    wrap_dim,
    wrap_dims,
)
from refflow.ops.rules.layouts import CONTIGUOUS
from refflow.ops.rules.operands import same_dtype


@op(method=True)
def ravel(input: Tensor) -> Tensor:
    """All elements as a contiguous vector, which is a view if it can be."""
    return input.contiguous().view(-1)


@op(method=True)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Splits one dim into several, of which one may be -1: the inverse of `flatten`."""
    dim = wrap_dim(dim, input)
    if not sizes or not input.ndim:
        raise RuntimeError(f"cannot unflatten shape {tuple(input.shape)} into sizes {tuple(sizes)}")
    resolved = input.new_empty(input.shape[dim], device="meta").view(sizes).shape
    return input.view(replaced(input.shape, dim, *resolved))


@op(method=True, reshapes=True)
def swapdims(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """`transpose`."""
    return input.transpose(dim0, dim1)


@op(method=True, reshapes=True)
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's name."""
    return input.transpose(axis0, axis1)


@op(method=True)
def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of each matrix, as a view."""
    return input.mH


@op("Tensor.", attribute=True)
def H(self: Tensor) -> Tensor:
    """The conjugate transpose of one matrix."""
    if self.ndim not in (0, 2):
        raise RuntimeError(f"needs a matrix, not shape {tuple(self.shape)}; mH takes batches")
    return self.mH


def listed(tensors: Sequence[Tensor | Sequence[Tensor]]) -> list[Tensor]:
    """The tensors in `f(a, b)` or in `f([a, b])`."""
    return [x for each in tensors for x in ([each] if isinstance(each, Tensor) else each)]


def _each(tensors: Sequence[Tensor | Sequence[Tensor]], grow: Callable[[Tensor], Tensor]) -> Any:
    grown = tuple(map(grow, listed(tensors)))
    return grown[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else grown


@op()
def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """A 0-d tensor becomes a vector. Several tensors give a tuple."""
    return _each(tensors, at_least_1d)


@op()
def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """A vector becomes a row."""
    return _each(tensors, lambda x: x if x.ndim > 1 else at_least_1d(x).unsqueeze(0))


@op()
def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """A matrix gains a last dim, and a vector first becomes a row."""
    return _each(tensors, lambda x: x if x.ndim > 2 else atleast_2d(x).unsqueeze(-1))


@op()
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor, expanded to the shape that they all broadcast to."""
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else x.expand(shape) for x in tensors)


@op()
def broadcast_like(
    x: Tensor, like_tensor: Tensor, broadcast_axes: Sequence[int] | None = None
) -> Tensor:
    """OneFlow's: a copy of `x` in the shape of `like_tensor`, which gets no gradient.

    With `broadcast_axes`, `x` has that shape but for those dims, which it lacks or has as 1.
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


@op()
def meshgrid(
    *tensors: Tensor | Sequence[Tensor], indexing: str | None = None
) -> tuple[Tensor, ...]:
    """Expands vector `i` along every dim of the grid but `i`. "xy" swaps the first two dims."""
    vectors = listed(tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"indexing must be 'ij' or 'xy', not {indexing!r}")
    if not vectors or any(x.ndim > 1 for x in vectors):
        raise RuntimeError(
            f"needs 0D or 1D tensors, not shapes {[tuple(x.shape) for x in vectors]}"
        )
    same_dtype(**{f"tensor {position}": x for position, x in enumerate(vectors)})
    shape = [x.numel() for x in vectors]
    alone = [x.view(replaced([1] * len(shape), dim, shape[dim])) for dim, x in enumerate(vectors)]
    grids = tuple(x.expand(shape) for x in alone)
    return tuple(x.transpose(0, 1) for x in grids) if indexing == "xy" and len(grids) > 1 else grids


@op()
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to pick one element of each vector. One vector is returned as it is."""
    if any(x.ndim != 1 for x in tensors):
        raise RuntimeError(f"needs 1D tensors, not shapes {[tuple(x.shape) for x in tensors]}")
    grids = meshgrid(tensors)
    return tensors[0] if len(tensors) == 1 else stack([grid.flatten() for grid in grids], 1)


@op()
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to pick `r` elements of a vector, in their order."""
    if input.ndim != 1 or r < 0:
        raise RuntimeError(f"needs a 1D tensor and r >= 0, not shape {tuple(input.shape)} and {r}")
    if input.is_meta and r:
        count = math.comb(len(input) + (r - 1) * with_replacement, r)
        return input[input.new_empty((count, r), dtype=dtypes.int64)]
    pick = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = np.array(list(pick(range(len(input)), r)), np.int64)
    return input[from_array(places.reshape(-1, r))] if r else input.new_empty(0)
