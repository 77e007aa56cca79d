"""Views that cut a tensor into pieces, under the names and rules of NumPy, or into windows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from refflow.core import dtypes
from refflow.core.arguments import Ints
from refflow.core.layout import Layout
from refflow.core.op import op
from refflow.core.primitive import view
from refflow.core.tensor import Tensor
from refflow.ops.creation import arange
from refflow.ops.rules.dims import replaced, size_along, wrap_dim
from refflow.ops.slicing import part


@op(method=True)
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """`split` by a list of sizes."""
    return input.split(split_sizes, dim)


@op(method=True, one_node=True)
def unsafe_split(input: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into pieces that may be written in place. Here that is safe: autograd follows it."""
    return _cut_alike(input, input.split(split_size, dim), dim)


@op(method=True, one_node=True)
def unsafe_chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`chunk` into pieces that may be written in place."""
    return _cut_alike(input, input.chunk(chunks, dim), dim)


@op(method=True, one_node=True)
def unsafe_split_with_sizes(
    input: Tensor, split_sizes: Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """`split_with_sizes` into pieces that may be written in place."""
    return _cut_alike(input, input.split(split_sizes, dim), dim)


def _cut_alike(x: Tensor, pieces: Sequence[Tensor], dim: int) -> tuple[Tensor, ...]:
    """The same pieces, each as a view of its own."""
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
    """Cuts before each index listed, as slices would; or into so many pieces, the longer first."""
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
    return tuple(part(input, parts=(*[slice(None)] * dim, slice(*span))) for span in spans)


def _split_evenly(input: Tensor, cuts: Ints, dim: int, least_dims: int) -> tuple[Tensor, ...]:
    if input.ndim < least_dims:
        raise RuntimeError(f"input needs at least {least_dims} dimensions, but has {input.ndim}")
    if isinstance(cuts, int) and (not cuts or input.shape[dim] % cuts):
        raise RuntimeError(f"size {input.shape[dim]} of dim {dim} is not divisible by {cuts}")
    return tensor_split(input, cuts, dim)


@op(method=True)
def hsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """`tensor_split` of the columns, or of a vector. A number of pieces must divide them evenly."""
    return _split_evenly(input, indices_or_sections, dim=int(input.ndim > 1), least_dims=1)


@op(method=True)
def vsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """As `hsplit`, of the rows."""
    return _split_evenly(input, indices_or_sections, dim=0, least_dims=2)


@op(method=True)
def dsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """As `hsplit`, of dim 2."""
    return _split_evenly(input, indices_or_sections, dim=2, least_dims=3)


@op("Tensor.")
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows of `size` along a dim, `step` apart, each in a new last dim. They may overlap."""
    dim = wrap_dim(dimension, self)
    if not 0 <= size <= size_along(self, dim):
        raise RuntimeError(f"size {size} does not fit dim {dim} of size {size_along(self, dim)}")
    if step < 1:
        raise RuntimeError(f"step must be at least 1, not {step}")
    return _unfold(self, dim=dim, size=size, step=step) if self.ndim else self.unsqueeze(0)[:size]


def _unfold_gradient(grad: Tensor, x_layout: Layout, dim: int, size: int, step: int) -> Tensor:
    sources = arange(x_layout.shape[dim], device=grad.device).unfold(0, size, step)
    in_rows = grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return grad.new_zeros(x_layout.shape).index_add_(dim, sources.flatten(), in_rows)


@view(x=_unfold_gradient)
def _unfold(x: Layout, *, dim: int, size: int, step: int) -> Layout:
    shape = (*replaced(x.shape, dim, (x.shape[dim] - size) // step + 1), size)
    return x.restrided(shape, (*replaced(x.strides, dim, step * x.strides[dim]), x.strides[dim]))
