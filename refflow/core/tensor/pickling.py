"""Pickles and deep-copies tensors. Tensors that shared a storage also share its copy."""

from __future__ import annotations

import copy
from typing import Any

from refflow.core.tensor import devices, dtypes
from refflow.core.tensor.base import new_uninitialised
from refflow.core.tensor.metadata import strided
from refflow.core.tensor.storage import Storage
from refflow.core.tensor.tensor import Tensor, wrap


def reduce(tensor: Tensor) -> tuple[Any, ...]:
    """Returns what pickle stores. Old pickles call `rebuild`, so its parameters must not change."""
    meta = tensor._desc
    geometry = meta.shape, meta.strides, meta.dtype.name, str(meta.device)
    storage = None if tensor.is_meta else tensor._storage
    arguments = storage, tensor._offset, *geometry, meta.conj, meta.neg, tensor.requires_grad
    return rebuild, (type(tensor), *arguments), attributes_of(tensor) or None


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Returns the attributes that the program has attached to a tensor."""
    return dict(vars(tensor))


def rebuild(
    kind: type[Tensor],
    storage: Storage | None,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: str,
    device: str,
    conj: bool,
    neg: bool,
    requires_grad: bool,
) -> Tensor:
    meta = strided(shape, strides, dtypes.BY_NAME[dtype], devices.device(device), conj, neg)
    storage = storage or Storage(offset + meta.nbytes)
    if meta.numel and not 0 <= offset <= storage.nbytes - meta.nbytes:
        raise ValueError(f"{meta} at byte {offset} does not fit {storage.nbytes} bytes")
    tensor = new_uninitialised(kind)
    tensor._become(wrap(storage, offset, meta))
    return tensor.requires_grad_(requires_grad)


def deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise RuntimeError("only a leaf of the graph can be deep-copied; use detach() or clone()")
    function, arguments, attributes = reduce(tensor)
    copied: Tensor = function(*copy.deepcopy(arguments, memo))
    memo[id(tensor)] = copied
    vars(copied).update(copy.deepcopy(attributes or {}, memo))
    copied._grad = copy.deepcopy(tensor._grad, memo)
    return copied
