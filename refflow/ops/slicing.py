"""Views of a part of a tensor. The gradient of one is zeros, with `grad` in that part."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from refflow.core.arguments import Ints
from refflow.core.layout import Layout, Shape
from refflow.core.op import op
from refflow.core.primitive import view
from refflow.core.tensor import Tensor
from refflow.ops.joining import cat, stack
from refflow.ops.rules.dims import out_of_bounds, replaced, wrap_dim
from refflow.ops.rules.strides import Part, indexed


def _part_gradient(grad: Tensor, x_layout: Layout, parts: Sequence[Part]) -> Tensor:
    whole = grad.new_zeros(x_layout.shape)
    whole[tuple(parts)] = grad
    return whole


@view(x=_part_gradient)
def part(x: Layout, *, parts: Sequence[Part]) -> tuple[Layout, int]:
    """`x[parts]`, for steps that are positive. The dims that no part speaks of stay."""
    return indexed(x, parts)


def check_index(index: int, dim: int, size: int) -> None:
    if not -size <= index < size:
        raise IndexError(out_of_bounds(index, dim, size))


def _existing_dim(dim: int, x: Tensor, error: type[Exception] = RuntimeError) -> int:
    if not x.ndim:
        raise error("a 0-d tensor has no dim to take a part of")
    return wrap_dim(dim, x)


@op(method=True)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """One slice along `dim`, which the result lacks."""
    dim = _existing_dim(dim, input, IndexError)
    check_index(index, dim, input.shape[dim])
    return part(input, parts=(*[slice(None)] * dim, index))


@op(method=True)
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` slices along `dim`. Unlike a Python slice, they must all exist."""
    dim = _existing_dim(dim, input)
    size = input.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"start {start} is out of range for dim {dim} of size {size}")
    start += size if start < 0 else 0
    if not 0 <= length <= size - start:
        raise RuntimeError(f"length {length} from {start} does not fit dim {dim} of size {size}")
    return part(input, parts=(*[slice(None)] * dim, slice(start, start + length)))


@op("Tensor.split")
def split_method(self: Tensor, split_size: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """`split`, whose method has another name for the size."""
    return split(self, split_size, dim)


@op()
def split(tensor: Tensor, split_size_or_sections: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """Consecutive pieces along `dim`: of the sizes listed, or of one size but for the last."""
    dim = _existing_dim(dim, tensor)
    total, wanted = tensor.shape[dim], split_size_or_sections
    if not isinstance(wanted, int):
        sizes = list(wanted)
    elif wanted > 0:
        sizes = [min(wanted, total - start) for start in range(0, total or 1, wanted)]
    else:
        sizes = [wanted]
    if min(sizes, default=0) < 0 or sum(sizes) != total:
        raise RuntimeError(f"split size {wanted} does not divide up dim {dim} of size {total}")
    return tuple(_split.several((), tensor, sizes=tuple(sizes), dim=dim))


@view(x=lambda grads, dim: cat(grads, dim))
def _split(x: Layout, *, sizes: Shape, dim: int) -> list[tuple[Layout, int]]:
    starts = itertools.accumulate(sizes, initial=0)
    return [
        (x.restrided(replaced(x.shape, dim, size), x.strides), start * x.strides[dim])
        for size, start in zip(sizes, starts, strict=False)
    ]


@op(method=True)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into pieces of `ceil(size / chunks)`, of which there may be fewer than `chunks`."""
    total = input.shape[_existing_dim(dim, input)]
    if chunks < 1:
        raise RuntimeError(f"chunks must be at least 1, not {chunks}")
    return input.split(-(-total // chunks) if total else [0] * chunks, dim)


@op(method=True)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Every slice along `dim`: the inverse of `stack`."""
    dim = _existing_dim(dim, input, IndexError)
    return tuple(_unbind.several((), input, dim=dim)) if input.shape[dim] else ()


@view(x=lambda grads, dim: stack(grads, dim))
def _unbind(x: Layout, *, dim: int) -> list[tuple[Layout, int]]:
    each = x.restrided(replaced(x.shape, dim), replaced(x.strides, dim))
    return [(each, index * x.strides[dim]) for index in range(x.shape[dim])]


@op(method=True)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The elements `[i, i + offset]` of two dims, which give way to one last dim."""
    rows, columns = wrap_dim(dim1, input), wrap_dim(dim2, input)
    if rows == columns:
        raise RuntimeError(f"dim1 {dim1} and dim2 {dim2} are the same dim")
    return _diagonal(input, offset=offset, rows=rows, columns=columns)


def _diagonal_gradient(
    grad: Tensor, x_layout: Layout, offset: int, rows: int, columns: int
) -> Tensor:
    whole = grad.new_zeros(x_layout.shape)
    whole.diagonal(offset, rows, columns).copy_(grad)
    return whole


@view(x=_diagonal_gradient)
def _diagonal(x: Layout, *, offset: int, rows: int, columns: int) -> tuple[Layout, int]:
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(x.shape[rows] - row, x.shape[columns] - column), 0)
    others = [dim for dim in range(x.ndim) if dim not in (rows, columns)]
    shape = [*(x.shape[dim] for dim in others), length]
    strides = [*(x.strides[dim] for dim in others), x.strides[rows] + x.strides[columns]]
    start = row * x.strides[rows] + column * x.strides[columns] if length else 0
    return x.restrided(shape, strides), start
