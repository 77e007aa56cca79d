"""Tracks where a storage's bytes are, and moves them to where a kernel can use them.

If the host has a copy, it is up to date. A kernel that writes to a storage drops that copy, and
`Storage.to_host` downloads a new one when the host reads it. A kernel that only reads keeps it, and
the GPU's copy stays valid until the storage's write count changes.

Some storages stay on the host. One kind is shared with NumPy, and so could change unnoticed. The
other belongs to a visitor: a `cpu` tensor that takes part in a call with `cuda` tensors. Kernels
get a copy of just the span that they read, and what they write is copied back at once. Likewise, a
storage that another library shares on the GPU stays there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from refflow._cuda.runtime import failures, ordering
from refflow._cuda.runtime.driver import Gpu, gpu_of, thread
from refflow._cuda.runtime.memory import Buffer, pool_of, pop_block, size_class
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import CPU, device
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array, Storage
from refflow.core.tensor.tensor import wrap

_LARGEST_NUMBER = 16  # In bytes.


class DeviceCopy(Buffer):
    """The GPU's copy of a storage, which is its `remote`."""

    __slots__ = ("is_blank", "is_lent", "uploaded_at")

    def __init__(self, nbytes: int, on: Gpu) -> None:
        Buffer.__init__(self, nbytes, on)
        self.is_blank = True  # Nothing has been written yet, so there is nothing to download.
        self.is_lent = False
        # The storage's `writes` when both copies were last equal.
        self.uploaded_at: int | None = None

    def download(self, destination: Array, writes: int) -> None:
        if not self.is_blank:
            fetch(Location(self, 0), destination)
            self.uploaded_at = writes


class Location(NamedTuple):
    """The location of a tensor's first element on the GPU. Hold it until the kernel is launched."""

    buffer: Buffer
    offset: int

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset


def new_tensor(meta: TensorMeta) -> Tensor:
    """Returns an uninitialised tensor whose memory is on a GPU."""
    on, nbytes = gpu_of(meta.device), meta.nbytes
    pool, size = pool_of(on), size_class(nbytes)
    copy = DeviceCopy.__new__(DeviceCopy)  # Its `__init__` is inlined here, for speed.
    copy.nbytes = nbytes
    stream = thread.lane.streams.get(on, 0) if on.side_streams else 0
    free_list = pool.free_lists.get((stream, size))
    copy.address = pop_block(free_list) if free_list else 0
    if not copy.address:
        pool.fill(copy, size)
    else:
        copy.size, copy.free_list, copy.pool = size, free_list, pool
        pool.allocated = allocated = pool.allocated + size
        if allocated > pool.peak_allocated:
            pool.peak_allocated = allocated
    copy.is_blank, copy.is_lent, copy.uploaded_at = True, False, None
    storage = Storage.__new__(Storage)
    storage.initialize(nbytes, None, 0)
    storage.remote = copy
    return wrap(storage, 0, meta)


def allocator(meta: TensorMeta) -> Callable[[], Tensor]:
    return partial(new_tensor, meta)


def gpu_for(metas: Sequence[TensorMeta]) -> Gpu:
    """Returns the GPU that computes a call."""
    for meta in metas:
        if meta.device is not CPU:
            return gpu_of(meta.device)
    return gpu_of(CPU)


def device_of(on: Gpu) -> device:
    return device("cuda", on.index)


def visitors(metas: Sequence[TensorMeta]) -> list[Gpu | None]:
    """Returns, for each tensor of a call, the GPU that it visits, or None if it is not
    a visitor.
    """
    says_cpu = [meta.device is CPU for meta in metas]
    visited = None if all(says_cpu) else gpu_for(metas)
    return [visited if each else None for each in says_cpu]


def is_uploaded(storage: Storage) -> bool:
    """Returns whether a storage that is on the host has an equal copy on a GPU."""
    copy = storage.remote
    return isinstance(copy, DeviceCopy) and copy.uploaded_at == storage.writes and not storage.loans


def stays_on_host(tensor: Tensor, visits: Gpu | None) -> bool:
    storage = tensor._storage
    if storage.loans or not visits:
        return bool(storage.loans)
    return bool(storage.address) or _device_copy(storage, visits).pool.gpu is not visits


def to_read(tensor: Tensor, visits: Gpu | None = None) -> Location:
    """Returns where a kernel can read the tensor's elements, and makes that GPU current."""
    storage, on = tensor._storage, _entered(tensor, visits)
    if stays_on_host(tensor, visits) and not _is_number_for(storage, on):
        span = Buffer(tensor._desc.nbytes, on)
        span.write(host_span(tensor), owner=storage.owner)
        return Location(span, 0)
    copy = _device_copy_on(storage, on)
    if storage.address and copy.uploaded_at != storage.writes:
        copy.write(storage.host_bytes())
        copy.is_blank, copy.uploaded_at = False, storage.writes
        ordering.publish(on)
    return Location(copy, tensor._offset)


def to_write(tensor: Tensor, visits: Gpu | None = None) -> Location:
    """Returns where a kernel should write all the tensor's elements. Call `written` afterwards."""
    storage, meta, on = tensor._storage, tensor._desc, _entered(tensor, visits)
    if stays_on_host(tensor, visits):
        return Location(Buffer(meta.nbytes, on), 0)
    if storage.address and not (meta.nbytes == storage.nbytes and meta.is_dense):
        return to_read(tensor)  # The rest of the storage must be preserved.
    return Location(_device_copy_on(storage, on), tensor._offset)


def written(tensor: Tensor, place: Location) -> None:
    meta = tensor._desc
    if isinstance(place.buffer, DeviceCopy):
        place.buffer.is_blank, place.buffer.uploaded_at = False, None
        tensor._storage.leave_host()
    elif meta.is_dense:
        fetch(place, host_span(tensor))
    else:  # The gaps between its elements must not be written.
        span = np.empty(meta.nbytes, np.uint8)
        fetch(place, span)
        arrays.memory_of(tensor)[...] = arrays.laid_over(span, 0, meta)


@contextmanager
def changed_by_host(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Wraps a block in which the host writes to the tensors, and invalidates the GPU's copies."""
    pairs = [(x, x._storage.remote) for x in tensors]
    copies = [(x, copy) for x, copy in pairs if isinstance(copy, DeviceCopy)]
    lent = [(x, copy) for x, copy in copies if copy.is_lent]
    for _, copy in lent:
        copy.is_lent = False
    try:
        yield
    finally:
        for _, copy in copies:
            copy.uploaded_at = None
        for x, _ in lent:
            lend(x)


def lend(tensor: Tensor) -> int:
    """Returns the address of a `cuda` tensor for another library.

    Its storage then stays on the GPU.
    """
    place = to_read(tensor)
    written(tensor, place)
    assert isinstance(place.buffer, DeviceCopy)
    place.buffer.is_lent = True
    return place.address


def fetch(place: Location, destination: Array) -> None:
    """Waits for the GPU and downloads. It raises instead if a kernel has failed."""
    failures.check(place.buffer.pool.gpu)
    place.buffer.read(destination, place.offset)


def host_span(tensor: Tensor) -> Array:
    """Returns the host's bytes from the tensor's first element to its last."""
    return tensor._storage.host_bytes()[tensor._offset : tensor._offset + tensor._desc.nbytes]


def _entered(tensor: Tensor, visits: Gpu | None) -> Gpu:
    on = visits or gpu_of(tensor._desc.device)
    if thread.lane.gpu is not on:
        on.enter()
    return on


def _is_number_for(storage: Storage, on: Gpu) -> bool:
    """Returns whether a visitor is small enough to keep a GPU copy.

    A graph's constants are then uploaded only once.
    """
    if storage.loans or storage.nbytes > _LARGEST_NUMBER:
        return False
    return _device_copy(storage, on).pool.gpu is on


def _device_copy(storage: Storage, on: Gpu) -> DeviceCopy:
    copy = storage.remote
    if not isinstance(copy, DeviceCopy):
        storage.remote = copy = DeviceCopy(storage.nbytes, on)
    return copy


def _device_copy_on(storage: Storage, on: Gpu) -> DeviceCopy:
    if _device_copy(storage, on).pool.gpu is not on:  # It is a number that has visited another GPU.
        storage.to_host()
        storage.remote = None
    return _device_copy(storage, on)
