"""Views that cut a tensor into pieces or into sliding windows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import view
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.ops.creation.ranges import arange
from refflow.ops.rules.dims import replace_dim, size_along, wrap_dim
from refflow.ops.shape.joining import cat, stack
from refflow.ops.shape.slicing import basic_index, existing_dim


@op("Tensor.split")
def split_method(self: Tensor, split_size: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """Splits as `split` does. The method differs only in the name of its size parameter."""
    return split(self, split_size, dim)


@op()
def split(tensor: Tensor, split_size_or_sections: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """Splits along `dim` into views of the given size, or of each size in a list.

    With a single size, the last view may be smaller.

    >>> refflow.split(refflow.arange(5), 2)
    (tensor([0, 1]), tensor([2, 3]), tensor([4]))
    """
    dim = existing_dim(dim, tensor)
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
def _split(x: TensorMeta, *, sizes: Shape, dim: int) -> list[tuple[TensorMeta, int]]:
    starts = itertools.accumulate(sizes, initial=0)
    return [
        (x.restrided(replace_dim(x.shape, dim, size), x.strides), start * x.strides[dim])
        for size, start in zip(sizes, starts, strict=False)
    ]


@op(method=True)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Splits along `dim` into views of size `ceil(size / chunks)`.

    There may be fewer than `chunks` of them.

    >>> refflow.arange(5).chunk(2)
    (tensor([0, 1, 2]), tensor([3, 4]))
    """
    total = input.shape[existing_dim(dim, input)]
    if chunks < 1:
        raise RuntimeError(f"chunks must be at least 1, not {chunks}")
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


@op(method=True)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Returns a view of every slice along `dim`. This is the inverse of `stack`.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> x.unbind(1)
    (tensor([1, 3]), tensor([2, 4]))
    """
    dim = existing_dim(dim, input, IndexError)
    return tuple(_unbind.several((), input, dim=dim)) if input.shape[dim] else ()


@view(x=lambda grads, dim: stack(grads, dim))
def _unbind(x: TensorMeta, *, dim: int) -> list[tuple[TensorMeta, int]]:
    each = x.restrided(replace_dim(x.shape, dim), replace_dim(x.strides, dim))
    return [(each, index * x.strides[dim]) for index in range(x.shape[dim])]


@op(method=True)
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Splits along `dim` into views of the listed sizes."""
    return input.split(split_sizes, dim)


@op(method=True, one_node=True)
def unsafe_split(input: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Splits like `split`, into views that may be written in place.

    In refflow that is safe, because autograd tracks the writes.
    """
    return _as_separate_views(input, input.split(split_size, dim), dim)


@op(method=True, one_node=True)
def unsafe_chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Splits like `chunk`, into views that may be written in place."""
    return _as_separate_views(input, input.chunk(chunks, dim), dim)


@op(method=True, one_node=True)
def unsafe_split_with_sizes(
    input: Tensor, split_sizes: Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Splits like `split_with_sizes`, into views that may be written in place."""
    return _as_separate_views(input, input.split(split_sizes, dim), dim)


def _as_separate_views(x: Tensor, pieces: Sequence[Tensor], dim: int) -> tuple[Tensor, ...]:
    """Returns the same pieces, each made by a view op of its own."""
    cuts = itertools.accumulate(piece.shape[dim] for piece in pieces[:-1])
    return tensor_split(x.resolve_conj(), list(cuts), dim)


@op(method=True)
def tensor_split(
    input: Tensor,
    indices_or_sections: Tensor | Ints | None = None,
    dim: int = 0,
    *,
    sections: int | None = None,
    indices: Sequence[int] | None = None,
) -> tuple[Tensor, ...]:
    """Splits along `dim` at the listed indices, or into a given number of views.

    If the size is not divisible by that number, the first views are longer by one.
    """
    cuts = next(
        (each for each in (indices_or_sections, sections, indices) if each is not None),
        None,
    )
    if cuts is None:
        raise TypeError("the argument indices_or_sections is missing")
    if not input.ndim:
        raise RuntimeError("a 0-d tensor has no dim to split")
    dim = wrap_dim(dim, input)
    if isinstance(cuts, Tensor):
        if cuts.dtype is not dtypes.int64 or cuts.ndim > 1:
            raise RuntimeError(
                f"indices_or_sections must be an int64 number or vector, not {cuts!r}"
            )
        cuts = cuts.tolist()
    if isinstance(cuts, int):
        if cuts < 1:
            raise RuntimeError(f"the number of sections must be at least 1, not {cuts}")
        size, longer = divmod(input.shape[dim], cuts)
        cuts = [piece * size + min(piece, longer) for piece in range(1, cuts)]
    spans = itertools.pairwise([0, *cuts, input.shape[dim]])
    return tuple(basic_index(input, parts=(*[slice(None)] * dim, slice(*span))) for span in spans)


def _split_evenly(input: Tensor, cuts: Ints, dim: int, least_dims: int) -> tuple[Tensor, ...]:
    if input.ndim < least_dims:
        raise RuntimeError(f"input needs at least {least_dims} dimensions, but has {input.ndim}")
    if isinstance(cuts, int) and (not cuts or input.shape[dim] % cuts):
        raise RuntimeError(f"size {input.shape[dim]} of dim {dim} is not divisible by {cuts}")
    return tensor_split(input, cuts, dim)


@op(method=True)
def hsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """Splits along dim 1, or a vector along dim 0. A number of sections must divide the size."""
    return _split_evenly(input, indices_or_sections, dim=int(input.ndim > 1), least_dims=1)


@op(method=True)
def vsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """Splits along dim 0. A number of sections must divide the size."""
    return _split_evenly(input, indices_or_sections, dim=0, least_dims=2)


@op(method=True)
def dsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """Splits along dim 2. A number of sections must divide the size."""
    return _split_evenly(input, indices_or_sections, dim=2, least_dims=3)


@op("Tensor.")
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Views sliding windows of `size` along a dim, `step` apart.

    The elements of each window are in a new last dim, and windows may overlap.
    """
    dim = wrap_dim(dimension, self)
    if not 0 <= size <= size_along(self, dim):
        raise RuntimeError(f"size {size} does not fit dim {dim} of size {size_along(self, dim)}")
    if step < 1:
        raise RuntimeError(f"step must be at least 1, not {step}")
    return _unfold(self, dim=dim, size=size, step=step) if self.ndim else self.unsqueeze(0)[:size]


def _unfold_gradient(grad: Tensor, x_meta: TensorMeta, dim: int, size: int, step: int) -> Tensor:
    sources = arange(x_meta.shape[dim], device=grad.device).unfold(0, size, step)
    in_rows = grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return grad.new_zeros(x_meta.shape).index_add_(dim, sources.flatten(), in_rows)


@view(x=_unfold_gradient)
def _unfold(x: TensorMeta, *, dim: int, size: int, step: int) -> TensorMeta:
    shape = (*replace_dim(x.shape, dim, (x.shape[dim] - size) // step + 1), size)
    return x.restrided(shape, (*replace_dim(x.strides, dim, step * x.strides[dim]), x.strides[dim]))
