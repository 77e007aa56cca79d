"""GPU memory that refflow shares with another library, which has streams of its own.

DLPack and the CUDA array interface call the default stream 1. The driver accepts both 1 and 0.
"""

from __future__ import annotations

from refflow._cuda.runtime import ordering, residency
from refflow._cuda.runtime.driver import gpu, gpu_of
from refflow.core.dispatch.queues import before_host_access
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Storage

DEFAULT_STREAM = 1


def stream_on(index: int) -> int:
    return gpu(index).stream or DEFAULT_STREAM


def lend(tensor: Tensor, stream: int | None) -> int:
    """Returns the tensor's address. `stream`, if given, waits until the values are ready."""
    before_host_access(tensor._storage)
    address = residency.lend(tensor)
    if stream is not None:
        on = gpu_of(tensor.device)
        ordering.follow(on, stream, on, on.stream or DEFAULT_STREAM)
    return address


class _Borrowed(residency.DeviceCopy):
    __slots__ = ("owner",)

    def __init__(self, address: int, nbytes: int, index: int, owner: object) -> None:
        self.borrow(address, nbytes, gpu(index))
        self.owner = owner
        self.is_blank, self.is_lent, self.uploaded_at = False, True, None


def borrow(address: int, nbytes: int, index: int, owner: object, stream: int | None) -> Storage:
    """Returns a storage that keeps `owner` alive. Our stream waits for `stream`, if given."""
    storage = Storage(nbytes)
    storage.remote = _Borrowed(address, nbytes, index, owner)
    if stream is not None:
        ordering.follow(gpu(index), stream_on(index), gpu(index), stream)
    return storage


def index_of(address: int) -> int:
    """Returns the index of the GPU that the memory is on."""
    on = gpu()
    if not address:
        return on.index
    ordinal = on.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(on.call("cuPointerGetAttribute", ordinal, address)[0])


def note_use(tensor: Tensor, index: int, stream: int) -> None:
    """Prevents reuse of the tensor's memory until that stream has finished with it."""
    before_host_access(tensor._storage)
    residency.to_read(tensor).buffer.note_use(gpu(index), stream)
