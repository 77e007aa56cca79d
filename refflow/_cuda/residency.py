"""Where a storage's bytes are, and getting them to where a kernel can use them.

The host's copy is right whenever there is one. A kernel that writes to a storage drops that copy,
and `Storage.to_host` fetches a new one when the host looks. A kernel that only reads leaves it,
and the GPU's copy serves until the storage's count of writes moves on.

Some storages stay on the host: one that NumPy shares, because it could change unseen, and that of
a `cpu` tensor which only visits, to be copied to or from a `cuda` one. Kernels get a copy of just
the span that they read, and what they write is brought back at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refflow._cuda import failures
from refflow._cuda.memory import Buffer
from refflow.core import arrays
from refflow.core.devices import CPU
from refflow.core.layout import Layout
from refflow.core.storage import Array, Storage
from refflow.core.tensor import Tensor, wrap


class DeviceCopy(Buffer):
    """A storage's `remote`."""

    __slots__ = ("is_blank", "uploaded_at")

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes)
        self.is_blank = True  # no kernel has written to it, so there is nothing to fetch
        self.uploaded_at: int | None = None  # the storage's `writes` when both copies were equal

    def download(self, destination: Array) -> None:
        if not self.is_blank:
            fetch(Place(self, 0), destination)


class Place(NamedTuple):
    """Where a tensor's first element is on the GPU. Hold it until the kernel is launched."""

    buffer: Buffer
    offset: int

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset


def new_tensor(layout: Layout) -> Tensor:
    storage = Storage(layout.nbytes)
    storage.remote = DeviceCopy(layout.nbytes)
    return wrap(storage, 0, layout)


def visitors(layouts: Sequence[Layout]) -> list[bool]:
    """Which of a call's tensors only visit the GPU."""
    has_cuda = any(layout.device is not CPU for layout in layouts)
    return [has_cuda and layout.device is CPU for layout in layouts]


def stays_on_host(tensor: Tensor, visits: bool) -> bool:
    storage = tensor._storage
    return bool(storage.loans or (visits and storage.address))


def to_read(tensor: Tensor, visits: bool = False) -> Place:
    """Where a kernel finds the tensor's elements."""
    if stays_on_host(tensor, visits):
        span = Buffer(tensor._layout.nbytes)
        span.write(host_span(tensor))
        return Place(span, 0)
    storage = tensor._storage
    copy = _device_copy(storage)
    if storage.address and copy.uploaded_at != storage.writes:
        copy.write(storage.host_bytes())
        copy.uploaded_at = storage.writes
    return Place(copy, tensor._offset)


def to_write(tensor: Tensor, visits: bool = False) -> Place:
    """Where a kernel is to put all of the tensor's elements. Call `written` after its launch."""
    storage, layout = tensor._storage, tensor._layout
    if stays_on_host(tensor, visits):
        return Place(Buffer(layout.nbytes), 0)
    if storage.address and not (layout.nbytes == storage.nbytes and layout.is_dense):
        return to_read(tensor)  # the rest of the storage has to survive
    return Place(_device_copy(storage), tensor._offset)


def written(tensor: Tensor, place: Place) -> None:
    layout = tensor._layout
    if isinstance(place.buffer, DeviceCopy):
        place.buffer.is_blank, place.buffer.uploaded_at = False, None
        tensor._storage.leave_host()
    elif layout.is_dense:
        fetch(place, host_span(tensor))
    else:  # the gaps between its elements are not ours to write
        span = np.empty(layout.nbytes, np.uint8)
        fetch(place, span)
        arrays.memory_of(tensor)[...] = arrays.laid_over(span, 0, layout)


def fetch(place: Place, destination: Array) -> None:
    """Waits for the GPU and downloads, unless a kernel has failed and left wrong values."""
    failures.check()
    place.buffer.read(destination, place.offset)


def host_span(tensor: Tensor) -> Array:
    """The host's bytes from the tensor's first element to its last."""
    return tensor._storage.host_bytes()[tensor._offset : tensor._offset + tensor._layout.nbytes]


def _device_copy(storage: Storage) -> DeviceCopy:
    copy = storage.remote
    if not isinstance(copy, DeviceCopy):
        storage.remote = copy = DeviceCopy(storage.nbytes)
    return copy
