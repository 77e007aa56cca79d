"""Collation, which turns a list of samples into a batch with the same structure."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from refflow.core.dispatch.backend import host_backend, using
from refflow.core.dispatch.queues import open_queues
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU, get_default_device
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.tensor import from_array
from refflow.core.threads import get_num_threads
from refflow.ops.creation.from_data import as_tensor, tensor
from refflow.ops.shape.joining import stack

_LARGE_SAMPLE = 64 << 10  # From this many bytes on, a threaded kernel beats a plain copy.


def allocate_on_host(meta: TensorMeta) -> Tensor:
    return host_backend().allocate(meta)


allocate: Callable[[TensorMeta], Tensor] = allocate_on_host
"""Allocates a batch. A worker replaces this, to collate directly into shared memory."""


def default_collate(batch: Any) -> Any:
    """Stacks tensors, arrays and numbers along a new first dim, inside dicts and sequences.

    Python floats become float64, strings stay in a sequence, and plain tuples become lists.
    """
    return collate(batch, collate_fn_map=default_collate_fn_map)


def collate(batch: Any, *, collate_fn_map: Mapping[Any, Callable[..., Any]] | None = None) -> Any:
    """Collates the leaves of the samples, each with the function that the map has for its class."""
    first, functions = batch[0], collate_fn_map or {}
    if function := functions.get(type(first)):
        return function(batch, collate_fn_map=functions)
    for kinds, function in functions.items():
        if isinstance(first, kinds):
            return function(batch, collate_fn_map=functions)
    inner = partial(collate, collate_fn_map=functions)
    if isinstance(first, Mapping):
        return _like_mapping(first, {key: inner([x[key] for x in batch]) for key in first})
    if isinstance(first, Sequence):
        if len(lengths := set(map(len, batch))) > 1:
            raise RuntimeError(f"a batch needs sequences of equal size, not {sorted(lengths)}")
        return _like_sequence(first, [inner(each) for each in zip(*batch, strict=True)])
    raise TypeError(f"default_collate(): cannot batch a {type(first).__name__}; give a collate_fn")


def default_convert(data: Any) -> Any:
    """Turns the NumPy arrays and numbers in a sample into tensors. Plain tuples become lists."""

    def convert(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "SUO"
        return as_tensor(leaf) if is_numeric else leaf

    return _map_leaves(convert, data)


def pinned(batch: Any) -> Any:
    """Applies `pin_memory()` to everything in the batch that has that method."""
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    return _map_leaves(lambda x: x.pin_memory() if hasattr(x, "pin_memory") else x, batch)


def collate_tensors(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Tensor:
    """Stacks tensors. Host tensors with equal metadata are copied as bytes, without any op."""
    meta = batch[0]._desc
    is_plain = meta.device is CPU and not (meta.conj or meta.neg)
    # From 4 dims on, `stack` may keep a channels-last order.
    if not (is_plain and (meta.is_contiguous or meta.ndim < 4)):
        return stack(list(batch))
    spans, size = [], meta.nbytes
    for x in batch:
        if type(x) is not Tensor or x._desc != meta:
            return stack(list(batch))
        storage, start = x._storage, x._offset
        if open_queues or storage.bytes is None or x.requires_grad:
            return stack(list(batch))
        spans.append(storage.bytes[start : start + size])
    if size >= _LARGE_SAMPLE and allocate is allocate_on_host and get_num_threads() > 1:
        with using(host_backend()):
            return stack(list(batch))
    result = allocate(dense((len(batch), *meta.shape), meta.dtype))
    if meta.is_contiguous:
        np.concatenate(spans, out=result._storage.host_bytes())
    else:
        np.stack([arrays.laid_over(x, 0, meta) for x in spans], out=arrays.memory_of(result))
    return result


def _collate_numbers(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Tensor:
    kinds = set(map(type, batch))
    if kinds in ({int}, {float}) and get_default_device() is CPU:
        with suppress(OverflowError):
            return from_array(np.array(batch, dtypes.OF_PYTHON[kinds.pop()].numpy))
    return tensor(batch, dtype=dtypes.float64 if isinstance(batch[0], float) else None)


def _collate_arrays(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Tensor:
    first = batch[0]
    dtype, kind = dtypes.of_numpy(first.dtype), type(first)
    if all(type(x) is kind and x.dtype == first.dtype and x.shape == first.shape for x in batch):
        result = allocate(dense((len(batch), *first.shape), dtype))
        if first.ndim:
            np.stack(batch, out=arrays.memory_of(result))
        else:
            arrays.memory_of(result)[...] = batch
        return result
    return stack([as_tensor(x) for x in batch]) if isinstance(first, np.ndarray) else tensor(batch)


def _collate_text(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Sequence[Any]:
    return batch


default_collate_fn_map: dict[Any, Callable[..., Any]] = {
    Tensor: collate_tensors,
    np.ndarray: _collate_arrays,
    (np.bool_, np.number): _collate_arrays,
    float: _collate_numbers,
    int: _collate_numbers,
    str: _collate_text,
    bytes: _collate_text,
}
"""The function for each class of leaf. Libraries add their own classes to it."""


def _map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, Mapping):
        return _like_mapping(data, {key: _map_leaves(function, data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _like_sequence(data, [_map_leaves(function, item) for item in data])
    return function(data)


def _like_mapping(model: Any, items: dict[Any, Any]) -> Any:
    """Returns the items in a mapping of the same class as `model`, if one can be constructed."""
    if type(model) is not dict:
        with suppress(TypeError):
            if not isinstance(model, MutableMapping):
                return type(model)(items)
            made = copy.copy(model)  # Copying keeps a default factory and other attributes.
            made.update(items)
            return made
    return items


def _like_sequence(model: Any, items: list[Any]) -> Any:
    if isinstance(model, tuple):
        return type(model)(*items) if hasattr(model, "_fields") else items
    if type(model) is not list:
        with suppress(TypeError):
            if not isinstance(model, MutableSequence):
                return type(model)(items)
            made = copy.copy(model)
            for position, item in enumerate(items):
                made[position] = item
            return made
    return items
