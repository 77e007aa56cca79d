"""Interpreting the dims and sizes that callers give, and broadcasting shapes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from refflow.core.dispatch.arguments import Ints
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.symbolic import SymbolicNumber


def wrap_dim(dim: int, x: Tensor, extra: int = 0) -> int:
    """Checks a dim of `x` and makes it non-negative.

    `extra` dims are added to the rank first, and a 0-d tensor counts as having one dim.
    """
    rank = max(x._desc.ndim + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"dim {dim} is out of range for shape {tuple(x.shape)}; expected {-rank} to {rank - 1}"
        )
    return dim % rank


def wrap_dims(dims: Ints, x: Tensor) -> Shape:
    """Wraps several distinct dims, in the order given.

    For a 0-d tensor they are checked and dropped.
    """
    wrapped = tuple([wrap_dim(dim, x) for dim in as_tuple(dims)])
    if len(wrapped) > 1 and len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim is repeated in {as_tuple(dims)}")
    return wrapped if x._desc.ndim else ()


def reduced_dims(dims: Ints | None, x: Tensor) -> Shape:
    """Returns the dims that a reduction removes, in ascending order. None and `()` mean all."""
    if isinstance(dims, int) and x._desc.ndim:
        return (wrap_dim(dims, x),)
    if dims is None or not as_tuple(dims):
        return tuple(range(x._desc.ndim))
    return tuple(sorted(wrap_dims(dims, x)))


def reduced_shape(shape: Shape, dims: Shape, keepdim: bool) -> Shape:
    sizes = []
    for dim in range(len(shape)):
        if dim not in dims:
            sizes.append(shape[dim])
        elif keepdim:
            sizes.append(1)
    return tuple(sizes)


def reduced_numel(shape: Shape, dims: Shape) -> int:
    """Returns how many elements are reduced into each result."""
    return prod([shape[dim] for dim in dims])


def out_of_bounds(index: int, dim: int, size: int) -> str:
    return f"index {index} is out of range: out of bounds for dimension {dim} with size {size}"


def size_along(x: Tensor, dim: int) -> int:
    """Returns the size of a wrapped dim. A 0-d tensor counts as a vector of one element."""
    return x.shape[dim] if x.ndim else 1


def at_least_1d(x: Tensor) -> Tensor:
    return x if x._desc.ndim else x.unsqueeze(0)


def as_tuple(values: Ints) -> Shape:
    is_single = type(values) is not tuple and isinstance(values, (int, SymbolicNumber))
    return (values,) if is_single else tuple(values)  # type: ignore[arg-type, return-value]


def parse_varargs(arguments: Sequence[Ints]) -> Shape:
    """Returns the sizes of a call that is written either `f(2, 3)` or `f((2, 3))`."""
    if len(arguments) == 1:
        return as_tuple(arguments[0])
    sizes: Any = tuple(arguments)
    is_valid = len(sizes) > 0
    for size in sizes:
        is_valid = is_valid and isinstance(size, (int, SymbolicNumber))
    if not is_valid:
        raise TypeError(f"expected several ints or one sequence of them, not {sizes}")
    return sizes  # type: ignore[no-any-return]


def replace_dim(values: Sequence[int], dim: int, *new: int) -> Shape:
    """Replaces the entry at `dim` with any number of `new` ones."""
    items = list(values)
    items[dim : dim + 1] = new
    return tuple(items)


def same_except(a: Shape, b: Shape, dim: int) -> bool:
    """Returns whether two shapes agree in their rank, and in every size but that of `dim`."""
    if len(a) != len(b):
        return False
    for other in range(len(a)):
        if other != dim and a[other] != b[other]:
            return False
    return True


def broadcast_shapes(*shapes: Ints) -> Shape:
    """Returns the broadcast shape.

    Shapes are aligned at their last dims, and sizes must be equal or 1.
    """
    return broadcast_all([as_tuple(shape) for shape in shapes])


def broadcast_all(shapes: list[Shape]) -> Shape:
    rank = 0
    for shape in shapes:
        rank = max(rank, len(shape))
    result = [1] * rank
    for shape in shapes:
        for own in range(len(shape)):
            size, dim = shape[own], rank - len(shape) + own
            if size < 0 or (size != 1 and result[dim] != 1 and result[dim] != size):
                raise RuntimeError(
                    f"shapes {' and '.join(map(str, shapes))} do not broadcast: "
                    f"size {result[dim]} meets size {size} at dim {dim}"
                )
            if size != 1:
                result[dim] = size
    return tuple(result)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    own, wanted = tuple(shape), tuple(target)
    added = len(wanted) - len(own)
    for dim in range(len(own) if added >= 0 else 0):
        if own[dim] != 1 and own[dim] != wanted[added + dim]:
            return False
    return added >= 0
