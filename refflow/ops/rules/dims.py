"""What a dim or a size that a caller gives means."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from refflow.core.dispatch.arguments import Ints
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape


def wrap_dim(dim: int, x: Tensor, extra: int = 0) -> int:
    """A negative dim counts from the end, of `x` with `extra` more dims. A 0-d tensor has dim 0."""
    rank = max(x._meta.ndim + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"dim {dim} is out of range for shape {tuple(x.shape)}; expected {-rank} to {rank - 1}"
        )
    return dim % rank


def wrap_dims(dims: Ints, x: Tensor) -> Shape:
    """Several dims, none twice, in the order given. That of a 0-d tensor is checked and dropped."""
    wrapped = tuple([wrap_dim(dim, x) for dim in as_tuple(dims)])
    if len(wrapped) > 1 and len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim is repeated in {as_tuple(dims)}")
    return wrapped if x._meta.ndim else ()


def reduced_dims(dims: Ints | None, x: Tensor) -> Shape:
    """The dims that a reduction removes, ascending. None means all, and so does `()`."""
    if isinstance(dims, int) and x._meta.ndim:
        return (wrap_dim(dims, x),)
    if dims is None or not as_tuple(dims):
        return tuple(range(x._meta.ndim))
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
    """How many elements go into each result of a reduction."""
    return prod([shape[dim] for dim in dims])


def out_of_bounds(index: int, dim: int, size: int) -> str:
    return f"index {index} is out of range: out of bounds for dimension {dim} with size {size}"


def size_along(x: Tensor, dim: int) -> int:
    """The size of a wrapped dim. A 0-d tensor counts as one element in a row."""
    return x.shape[dim] if x.ndim else 1


def at_least_1d(x: Tensor) -> Tensor:
    return x if x._meta.ndim else x.unsqueeze(0)


def as_tuple(values: Ints) -> Shape:
    return (values,) if isinstance(values, int) else tuple(values)


def parse_varargs(arguments: Sequence[Ints]) -> Shape:
    """The sizes in `f(2, 3)` or in `f((2, 3))`."""
    if len(arguments) == 1:
        return as_tuple(arguments[0])
    sizes: Any = tuple(arguments)
    is_valid = len(sizes) > 0
    for size in sizes:
        is_valid = is_valid and isinstance(size, int)
    if not is_valid:
        raise TypeError(f"expected several ints or one sequence of them, not {sizes}")
    return sizes  # type: ignore[no-any-return]


def replace_dim(values: Sequence[int], dim: int, *new: int) -> Shape:
    """`values` with those in `new`, be they none or several, in place of the one at `dim`."""
    items = list(values)
    items[dim : dim + 1] = new
    return tuple(items)


def same_except(a: Shape, b: Shape, dim: int) -> bool:
    """Whether two shapes agree in their rank, and in every size but that of `dim`."""
    if len(a) != len(b):
        return False
    for other in range(len(a)):
        if other != dim and a[other] != b[other]:
            return False
    return True


def broadcast_shapes(*shapes: Ints) -> Shape:
    """Shapes are aligned at their ends. Sizes must then agree, except that 1 stretches."""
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
