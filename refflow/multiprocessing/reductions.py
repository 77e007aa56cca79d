"""Makes `multiprocessing` pickle tensors as references to shared memory, not as values.

This applies to everything that it sends, such as a process's arguments and the items of a queue. As
in PyTorch, it is registered on import, so it also applies to Python's own module.
"""

from __future__ import annotations

import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

from refflow.core.interop import mappings
from refflow.core.interop.mappings import SharedMapping
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Storage, storage_of
from refflow.multiprocessing import descriptors
from refflow.ops.creation.storages import TypedStorage, UntypedStorage

LARGEST_ENCLOSED = 16 << 10
"""Up to this many bytes, the values are sent too, in case the sender ends before they are read."""


def _share(storage: Storage) -> None:
    if storage.nbytes and not isinstance(storage.owner, SharedMapping):
        # A queue pickles on a thread of its own, while an op may be reading the old memory.
        is_in_use = threading.current_thread() is not threading.main_thread()
        mappings.share(storage, keep_old=is_in_use).is_implicit = True


def _reduce(pickler: ForkingPickler, obj: Any) -> Any:
    if isinstance(obj, Tensor):
        if type(obj).__reduce_ex__ is Tensor.__reduce_ex__:
            if obj.requires_grad and not obj.is_leaf:
                raise RuntimeError(
                    "cannot send a tensor that requires grad and is not a leaf to another "
                    "process, since gradients cannot flow back; call detach() on it first"
                )
            if obj.is_cpu:
                _share(obj._storage)
    elif isinstance(obj, TypedStorage | UntypedStorage):
        if obj.device.type == "cpu":
            _share(obj._storage)
    elif isinstance(obj, Storage) and isinstance(mapping := obj.owner, SharedMapping):
        is_enclosed = mapping.is_implicit and obj.nbytes <= LARGEST_ENCLOSED
        values = obj.host_bytes().tobytes() if is_enclosed else None
        ticket = descriptors.offer(mapping, is_needed=values is None)
        return _receive, (ticket, mapping.nbytes, obj.nbytes, values)
    return NotImplemented


def _receive(ticket: descriptors.Ticket, mapped: int, nbytes: int, values: bytes | None) -> Storage:
    if (descriptor := descriptors.collect(ticket)) is not None:
        storage = mappings.shared_storage(descriptor, mapped)
        storage.nbytes = nbytes
        return storage
    if values is None:
        raise ConnectionError(
            "cannot receive a shared tensor: the process that sent it has ended, or the message "
            "was read before. Keep the sender alive until the tensor has arrived"
        )
    return storage_of(values)


# `ForkingPickler.register` matches exact classes, and would miss subclasses.
ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign, assignment]
