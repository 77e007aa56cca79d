"""Copying forms of the view ops, and ops that copy a tensor with one view's elements replaced."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import OPS, Out, op
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.pointwise import complex_numbers  # noqa: F401
from refflow.ops.rules.dims import wrap_dim
from refflow.ops.rules.result_meta import CONTIGUOUS
from refflow.ops.shape import (
    slicing,  # noqa: F401
    splitting,  # noqa: F401
    views,  # noqa: F401
)


def _declare_copy(name: str, of_view: str) -> None:
    viewed = OPS[of_view].body

    @functools.wraps(viewed)
    def copied(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = OPS[of_view].forms[of_view](x.resolve_conj(), *args, **kwargs)
        if isinstance(found, Tensor):
            return found.clone(memory_format=CONTIGUOUS)
        return tuple(each.clone(memory_format=CONTIGUOUS) for each in found)

    copied.__doc__ = f"Returns a contiguous copy of the result of `{of_view}`."
    out = Out.CASTS if name == "split_copy" else Out.EXACT
    op(name, out=out, method=name == "narrow_copy", one_node=True)(copied)


_VIEWS = """
    as_strided detach diagonal Tensor.expand narrow permute select split split_with_sizes
    squeeze t transpose unbind Tensor.unfold unsqueeze view_as_complex view_as_real
"""
COPIES = {view: f"{view.removeprefix('Tensor.')}_copy" for view in _VIEWS.split()}
for _view, _name in COPIES.items():
    _declare_copy(_name, _view)


@op(out=Out.EXACT)
def view_copy(input: Tensor, size: Ints | dtypes.dtype) -> Tensor:
    """Returns a contiguous copy with another shape or dtype.

    Unlike `view`, it accepts any strides.
    """
    return input.resolve_conj().clone(memory_format=CONTIGUOUS).view(size)


@op(out=Out.EXACT)
def alias_copy(input: Tensor) -> Tensor:
    """Returns a contiguous copy."""
    return input.clone(memory_format=CONTIGUOUS)


@op(out=Out.EXACT)
def slice_copy(
    input: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """Returns a contiguous copy of `start:end:step` along `dim`."""
    return alias_copy(_sliced(input, dim, slice(start, end, step)))


@op(method=True)
def slice_inverse(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """Undoes the slicing of `src` that gave `input`, by viewing it with `src`'s layout."""
    return input.as_strided(src.shape, src.stride(), src.storage_offset())


def _sliced(x: Tensor, dim: int, span: slice) -> Tensor:
    if span.step < 1:
        raise RuntimeError(f"step must be positive, not {span.step}")
    return x[(*[slice(None)] * wrap_dim(dim, x), span)]


def _clone_with_storage(x: Tensor) -> Tensor:
    """Copies the whole storage, and keeps the strides and offset.

    A tensor that is expanded, or whose sizes are symbolic, is simply cloned.
    """
    if x._desc.is_expanded or x._desc.concrete_shape is not x._desc.shape:
        return x.clone()
    storage = x.detach().as_strided([x._storage.nbytes // x.itemsize], [1], 0).clone()
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).detach().copy_(x)


def _with_part(whole: Tensor, place: Tensor, src: Tensor) -> Tensor:
    if src.shape != place.shape:
        raise RuntimeError(f"src must have shape {tuple(place.shape)}, not {tuple(src.shape)}")
    place.copy_(src)
    return whole


@op(method=True)
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """Copies `input`, and replaces `input.select(dim, index)` with `src`."""
    return _with_part(whole := _clone_with_storage(input), whole.select(dim, index), src)


@op(method=True, out=Out.EXACT)
def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """Copies `input`, and replaces the slice `start:end:step` along `dim` with `src`."""
    return _with_part(
        whole := _clone_with_storage(input), _sliced(whole, dim, slice(start, end, step)), src
    )


@op(method=True)
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """Copies `input`, and replaces a diagonal with `src`."""
    return _with_part(whole := _clone_with_storage(input), whole.diagonal(offset, dim1, dim2), src)


@op(method=True)
def as_strided_scatter(
    input: Tensor,
    src: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    """Copies `input`, and replaces the elements of an `as_strided` view with `src`."""
    whole = _clone_with_storage(input)
    return _with_part(whole, whole.as_strided(size, stride, storage_offset), src)
