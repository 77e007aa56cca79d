"""Indexing with square brackets: `x[key]` and `x[key] = value`.

Ints, slices, `None` and `...` (basic indexing) are applied first, and give a view. Tensors, arrays
and lists (advanced indexing) are then applied to that view, and give a copy. NumPy differs, because
it treats an int beside an array as an array.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import convert
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.core.tensor.symbolic import SymbolicNumber
from refflow.ops.creation.from_data import tensor
from refflow.ops.indexing.masks import true_positions
from refflow.ops.indexing.primitives import index_accumulate, index_read, index_write, indexed_shape
from refflow.ops.rules.dims import broadcasts_to
from refflow.ops.rules.operands import checked_constant, same_dtype, to_dtype
from refflow.ops.rules.result_meta import (
    broadcast_strides,
    contiguous_like,
    dense_like,
    stride_order,
)
from refflow.ops.rules.strides import Part, basic_parts, strides_for
from refflow.ops.shape.slicing import basic_index, check_index

_MASKS = (dtypes.bool, dtypes.uint8)
_NESTED = (Tensor, list, tuple, slice, np.ndarray, type(None), type(...))
_AS_TENSOR = (bool, np.bool_, list, tuple, range, str, np.ndarray)
_WHOLE = slice(None)


@op("Tensor.")
def __getitem__(self: Tensor, key: Any) -> Tensor:
    """Reads `self[key]`.

    The result is a view for ints, slices, `None` and `...`, and a copy if the key has a tensor, an
    array or a list.

    >>> x = refflow.arange(6).view(2, 3)
    >>> x[1, ::2], x[x > 3]
    (tensor([3, 5]), tensor([4, 5]))
    """
    if (parts := basic_parts(key, self.ndim)) is not None:
        return basic_index(self, parts=parts)
    x, advanced = _split_key(self, key)
    if not advanced:
        return x
    x, indices, first = _make_adjacent(x, advanced)
    return index_read(_result_meta(x, indices, first), x, indices, first=first, wraps=True)


@op("Tensor.")
def __setitem__(self: Tensor, key: Any, value: Any) -> None:
    """Broadcasts `value` and writes it to `self[key]`. If an index repeats, the last write wins."""
    if key is False:
        return
    if isinstance(key, Tensor) and isinstance(value, (int, float)) and _is_leading_mask(key, self):
        # `masked_fill_` does not read the mask on the host as `nonzero` would, so it can be
        # captured.
        fill = to_dtype(checked_constant(value, dtypes.accumulator(self.dtype)), self.dtype)
        spare = self.ndim - key.ndim
        self.masked_fill_(key.view(*key.shape, *[1] * spare) if spare else key, fill)
        return
    parts = basic_parts(key, self.ndim)
    if parts is None:
        x, advanced = _split_key(self, key, writes=True)
    else:
        x, advanced = basic_index(self, parts=parts), {}
    if isinstance(value, np.ndarray):
        value = self.new_tensor(value)
    if not isinstance(value, Tensor):
        number = value if type(value) is float else convert("value", value, "Number")
        value = checked_constant(number, dtypes.accumulator(self.dtype))
    if not advanced:
        value = _checked_value(value, x._desc.shape)
        may_lie_inside = value._storage is x._storage and value.ndim < x.ndim
        x.copy_(value.expand(x.shape) if may_lie_inside else value)
    else:
        value = value.to(self.dtype) if value.numel() == 1 else value
        x.index_put_([advanced.get(dim) for dim in range(max(advanced) + 1)], value)


@op(method=True, inplace=True, aliases=["index_put_"])
def index_put(
    input: Tensor,
    indices: Any,
    values: Tensor,
    accumulate: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `input` after `input[indices] = values`.

    With `accumulate` the values are added, including those of repeated indices.
    """
    same_dtype(input=input, values=values)
    if not isinstance(indices, (tuple, list)) or not all(
        [index is None or isinstance(index, Tensor) for index in indices]
    ):
        raise TypeError(f"indices must be a sequence of tensors, not {type(indices).__name__}")
    key = tuple([_WHOLE if index is None else index for index in indices])
    x, advanced = _split_key(input, key[0] if len(key) == 1 else key, unwrap=False, writes=True)
    if not advanced:
        raise IndexError("indices holds no tensor")
    moved, places, first = _make_adjacent(x, advanced)
    if input.is_meta and values.ndim > (after := moved.ndim - first - len(places)):
        # Only `values` can tell how many elements a meta mask selects.
        count = values.shape[-1 - after]
        if indexed_shape((), places, 0)[-1:] == (1,):
            places = [index.expand(*index.shape[:-1], count) for index in places]
    values = _checked_value(values, indexed_shape(moved.shape, places, first))
    if not moved._desc.numel and not input.is_meta:  # No kernel will run to check the bounds.
        is_indexed = all([index._desc.numel for index in places])
        if is_indexed and 0 in moved._desc.shape[first : first + len(places)]:
            raise IndexError("an index is out of bounds for a dimension with size 0")
    write = index_accumulate if accumulate else index_write
    if out is not None:  # `out` is `input`, so `moved` is a view of it.
        write(moved, moved, places, values, first=first, wraps=True)
        return out
    result = write(dense_like(moved), moved, places, values, first=first, wraps=True)
    if moved is not x:
        result = result.movedim(tuple(range(len(advanced))), tuple(advanced))
    return result if x is input else result.view(input.shape)


def _is_leading_mask(key: Tensor, x: Tensor) -> bool:
    if key.dtype is not dtypes.bool or key.device != x.device:
        return False
    # This rules out that the mask is `x` itself.
    is_plain = x.dtype is not dtypes.bool and not x._desc.may_overlap
    return is_plain and key.ndim > 0 and key._desc.shape == x._desc.shape[: key.ndim]


def _checked_value(value: Tensor, shape: Shape) -> Tensor:
    """Checks that `value` broadcasts to `shape`, and drops any extra leading dims of size 1."""
    own = value._desc.shape
    extra = max(len(own) - len(shape), 0)
    if own[:extra] != (1,) * extra or not broadcasts_to(own[extra:], shape):
        raise RuntimeError(
            f"a value of shape {tuple(value.shape)} does not broadcast to shape {tuple(shape)}"
        )
    return value.view(own[extra:]) if extra else value


def _split_key(
    x: Tensor, key: Any, unwrap: bool = True, writes: bool = False
) -> tuple[Tensor, dict[int, Tensor]]:
    """Applies the basic indices, and returns that view with the int64 tensors that
    index its dims.
    """
    if type(key) is tuple and len(key) == 1:
        key = key[0] if type(key[0]) is Tensor else key
    if type(key) is Tensor and key.ndim > 0 and x.ndim and key.device is x.device:
        # One tensor of indices, or one mask, is the usual key.
        if key.dtype is dtypes.int64:
            return x, {0: key}
        if key.dtype is dtypes.bool and key.ndim <= x.ndim:
            return x, dict(enumerate(_positions(key, x._desc.shape[: key.ndim], 0, writes)))
    items = [_normalize_index(item, x, unwrap) for item in _as_items(key)]
    spare = x.ndim - sum([_dims_taken(item) for item in items])
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {tuple(x.shape)}")
    parts: list[Part] = []
    advanced: dict[int, Tensor] = {}
    dim = dropped = 0  # The current dim of `x`, and how many earlier dims the view has dropped.
    for item in items:
        taken = _dims_taken(item)
        if item is ...:
            taken, spare = spare, 0
        if isinstance(item, Tensor):
            positions = _positions(item, x._desc.shape[dim : dim + taken], dim, writes)
            for place, index in enumerate(positions, len(parts) - dropped):
                advanced[place] = index
            parts += [_WHOLE] * taken if taken else [None]
        elif item is ...:
            parts += [_WHOLE] * taken
        else:
            if isinstance(item, (int, SymbolicNumber)):
                check_index(item, dim, x.shape[dim])  # type: ignore[arg-type]
                dropped += 1
            parts.append(item)
        dim += taken
    if advanced and all([part is _WHOLE or part == _WHOLE for part in parts]):
        return x, advanced
    return basic_index(x, parts=tuple(parts)), advanced


def _as_items(key: Any) -> tuple[Any, ...]:
    """Splits a key into one index per dim.

    By an old convention, a short nested list counts as a tuple.
    """
    if isinstance(key, list) and len(key) < 32 and any([isinstance(x, _NESTED) for x in key]):
        return tuple(key)
    return key if isinstance(key, tuple) else (key,)


def _normalize_index(item: Any, x: Tensor, unwrap: bool) -> Any:
    """Converts one index to None, `...`, an int, a slice of ints or a tensor."""
    if item is None or item is ... or type(item) is int or isinstance(item, SymbolicNumber):
        return item
    if (
        type(item) is Tensor
        and item.dtype is dtypes.int64
        and item.ndim
        and item.device is x.device
    ):
        return item
    if isinstance(item, slice):
        bounds = item.start, item.stop, item.step
        start, stop, step = [bound if bound is None else _slice_bound(bound) for bound in bounds]
        if step is not None and step < 1:
            raise ValueError(f"the step of a slice must be greater than zero, not {step}")
        return slice(start, stop, step)
    if isinstance(item, _AS_TENSOR):
        item = tensor(item, device=devices.CPU)
        if item.dtype not in _MASKS and (not item.dtype.is_inexact or not item.numel()):
            item = item.long()
    if isinstance(item, (int, np.integer)):
        return int(item)
    if not isinstance(item, Tensor):
        raise IndexError(f"{type(item).__name__} {item!r} cannot be an index")
    if item.dtype not in _MASKS and not item.dtype.is_inexact and not item.ndim and unwrap:
        return int(item)
    if item.dtype not in (*_MASKS, dtypes.int32, dtypes.int64):
        raise IndexError(f"indices must be int64, int32, uint8 or bool, not {item.dtype.name}")
    if item.device not in (devices.CPU, x.device):
        raise RuntimeError(f"indices on {item.device} cannot index a tensor on {x.device}")
    return item


def _slice_bound(bound: Any) -> Any:
    if type(bound) is int or (isinstance(bound, SymbolicNumber) and type(bound.value) is int):
        return bound
    if not hasattr(bound, "__index__"):
        raise TypeError(f"slice indices must be integers or None, not {type(bound).__name__}")
    return operator.index(bound)


def _dims_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in _MASKS:
        return item.ndim
    return 0 if item is None or item is ... else 1


def _positions(index: Tensor, sizes: Shape, dim: int, writes: bool) -> Sequence[Tensor]:
    """Converts an index to int64 tensors.

    A mask becomes its true positions, and a 0-d mask indexes a new dim of size 1.
    """
    if index.dtype not in _MASKS:
        return [to_dtype(index, dtypes.int64)]
    if index._desc.shape != sizes:
        raise IndexError(
            f"a mask of shape {tuple(index.shape)} does not match the sizes {tuple(sizes)} "
            f"from dim {dim} on"
        )
    if writes and index.is_meta:  # A write needs no count, so one position stands for them all.
        return [index.new_empty(1, dtype=dtypes.int64)] * max(index.ndim, 1)
    return true_positions(to_dtype(index, dtypes.bool))


def _make_adjacent(x: Tensor, advanced: dict[int, Tensor]) -> tuple[Tensor, list[Tensor], int]:
    """Makes the indexed dims adjacent, by moving them to the front unless they already are."""
    dims, indices = tuple(advanced), list(advanced.values())
    indices = [index if index.device is x.device else index.to(x.device) for index in indices]
    if dims[-1] - dims[0] < len(dims):
        return x, indices, dims[0]
    return x.movedim(dims, tuple(range(len(dims)))), indices, 0


def _result_meta(x: Tensor, indices: list[Tensor], first: int) -> TensorMeta:
    """Lays out the result in memory as a pointwise op on `x` and the indices would."""
    shape = indexed_shape(x._desc.shape, indices, first)
    if x._desc.is_row_major and all([index._desc.is_row_major for index in indices]):
        return contiguous_like(x, shape)
    after = x.stride()[first + len(indices) :]
    rank = len(shape) - first - len(after)
    guides = [x._desc.restrided(shape, (*x.stride()[:first], *[0] * rank, *after))]
    for index in indices:
        advanced = shape[first : first + rank]
        stretched = index._desc.restrided(advanced, broadcast_strides(index._desc, advanced))
        padded = (*[1] * first, *advanced, *[1] * len(after))
        guides.append(stretched.restrided(padded, strides_for(stretched, padded) or ()))
    return dense(shape, x.dtype, x.device, stride_order(shape, guides))
