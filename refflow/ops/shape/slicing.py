"""Views of a part of a tensor. Their gradient is `grad` in that part, and zero elsewhere."""

from __future__ import annotations

from collections.abc import Sequence

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import view
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.rules.dims import out_of_bounds, wrap_dim
from refflow.ops.rules.strides import Part, indexed


def _part_gradient(grad: Tensor, x_meta: TensorMeta, parts: Sequence[Part]) -> Tensor:
    if all([part is None or part == slice(None) for part in parts]):
        return grad.view(x_meta.shape)
    whole = grad.new_zeros(x_meta.shape)
    whole[tuple(parts)] = grad
    return whole


@view(x=_part_gradient)
def basic_index(x: TensorMeta, *, parts: Sequence[Part]) -> tuple[TensorMeta, int]:
    """Views `x[parts]`. Steps must be positive, and the dims after the last part are kept whole."""
    return indexed(x, parts)


def check_index(index: int, dim: int, size: int) -> None:
    if not -size <= index < size:
        raise IndexError(out_of_bounds(index, dim, size))


def existing_dim(dim: int, x: Tensor, error: type[Exception] = RuntimeError) -> int:
    if not x.ndim:
        raise error("a 0-d tensor has no dim to slice")
    return wrap_dim(dim, x)


@op(method=True)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """Views the slice at `index` along `dim`, and removes that dim."""
    dim = existing_dim(dim, input, IndexError)
    check_index(index, dim, input.shape[dim])
    return basic_index(input, parts=(*[slice(None)] * dim, index))


@op(method=True)
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Views `length` slices along `dim`, from `start`. Unlike in Python, they must all exist.

    >>> refflow.arange(5).narrow(0, 1, 3)
    tensor([1, 2, 3])
    """
    dim = existing_dim(dim, input)
    size = input.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"start {start} is out of range for dim {dim} of size {size}")
    start += size if start < 0 else 0
    if not 0 <= length <= size - start:
        raise RuntimeError(f"length {length} from {start} does not fit dim {dim} of size {size}")
    return basic_index(input, parts=(*[slice(None)] * dim, slice(start, start + length)))
