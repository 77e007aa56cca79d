"""The memory that a tensor and its views share."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from refflow.core.dispatch.queues import before_host_access, open_queues
from refflow.core.state import current_thread

Result = TypeVar("Result")
Array = NDArray[Any] | Any  # NumPy returns a scalar where one would expect a 0-d array.


class Remote(Protocol):
    """The copy of a storage that is on a GPU."""

    address: int
    is_lent: bool  # Whether another library shares this copy, and may write to it unnoticed.

    def download(self, destination: Array, writes: int) -> None: ...


class OutOfMemoryError(RuntimeError):
    """The GPU has no room for a tensor, even after emptying the cache. The process can continue."""


class Region:
    """Owns host memory that NumPy did not allocate. An array from `np.asarray` keeps it alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.address, self.nbytes = address, nbytes
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


class PinnedRegion(Region):
    """Page-locked memory."""

    # Whether the next upload may go on reading this memory after the upload call has returned.
    allows_late_read = False


class Counter:
    """Counts the in-place writes that autograd must notice. Views share one version counter."""

    __slots__ = ("__weakref__", "is_inference", "version")

    version: int
    is_inference: bool  # Whether its tensors were created in `inference_mode`.


def new_counter() -> Counter:
    counter = Counter.__new__(Counter)
    counter.version, counter.is_inference = 0, current_thread().inference
    return counter


_created = 0


def next_serial() -> int:
    """The `serial` that the next storage will get."""
    return _created


class Storage:
    """A buffer of bytes, which is on the host, on a GPU or on both."""

    __slots__ = (
        "__weakref__",
        "address",  # The address of the bytes on the host, or 0 while they are not there.
        "bytes",  # The same memory as an array of uint8, or None.
        "donor",  # After a resize, the storage whose memory this one took over.
        "loans",  # How many NumPy arrays share the memory, and may write to it unnoticed.
        "mark",  # `CONSTANT`, `EXPOSED`, None, or its `writes` when compiled code last read it.
        "nbytes",
        "read_only",
        "remote",  # The copy on a GPU, or None.
        "serial",  # How many storages were created before it.
        "writes",  # Counts all writes, including those that version counters miss.
    )
    mark: Any
    donor: Storage | None

    def __init__(self, nbytes: int, bytes: Array | None = None, address: int = 0) -> None:
        self.initialize(nbytes, bytes, address)

    def initialize(self, nbytes: int, bytes: Array | None, address: int) -> None:
        """Sets every field. An allocator calls this directly, which is faster than `__init__`."""
        global _created
        self.serial, _created = _created, _created + 1
        self.nbytes = nbytes
        self.bytes: Any = bytes
        self.address = address
        self.remote: Remote | None = None
        self.mark = self.donor = None
        self.writes = self.loans = 0
        self.read_only = False

    def to_host(self) -> int:
        """Makes the host's copy current, downloading it if necessary, and returns its address."""
        if open_queues:
            before_host_access(self)
        if not self.address:
            if self.remote is None:
                raise NotImplementedError("a tensor on the meta device has no values")
            arrived = _host_bytes(self.nbytes)
            self.remote.download(arrived, self.writes)
            self.bytes = arrived
            if self.remote.is_lent:  # Others may change the GPU's copy, so this one is not kept.
                return int(arrived.ctypes.data)
            self.address = arrived.ctypes.data
        return self.address

    def leave_host(self) -> None:
        """Drops the host's copy, because the GPU is about to change its own."""
        self.bytes, self.address = None, 0

    def adopt(self, donor: Storage) -> None:
        """Takes over the memory and the size of `donor`, which no tensor may use afterwards."""
        if open_queues:
            before_host_access(self)
            before_host_access(donor)
        self.leave_host()
        self.donor = donor
        self.nbytes, self.bytes, self.address = donor.nbytes, donor.bytes, donor.address
        self.remote, self.writes = donor.remote, max(self.writes, donor.writes) + 1
        self.read_only = False

    def host_bytes(self) -> Array:
        """Returns bytes for immediate use. Unlike `lend`, it does not keep the storage alive."""
        self.to_host()
        assert self.bytes is not None
        return self.bytes[: self.nbytes]

    def lend(self) -> Array:
        """Returns the bytes as an array. The storage stays on the host while the array exists."""
        return np.asarray(_Loan(self))

    @property
    def owner(self) -> object:
        """The `Region` that owns the host's bytes, if NumPy did not allocate them."""
        return getattr(self.bytes, "base", None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        before_host_access(self)
        if not (self.address or self.remote):
            return Storage(self.nbytes)
        return storage_of(self.host_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return storage_of, (self.host_bytes().tobytes(),)


class _Loan:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        storage.loans += 1
        self.memory = storage.host_bytes()  # Keeps the bytes alive if the storage moves.
        self.__array_struct__ = self.memory.__array_struct__

    def __del__(self) -> None:
        self.storage.loans -= 1
        self.storage.writes += 1  # The borrower may have written to it.


def address_of(vector: Any) -> int:
    try:  # This is five times faster than asking NumPy.
        return ctypes.addressof(ctypes.c_char.from_buffer(vector))
    except (TypeError, ValueError):  # The array is read-only or empty, or NumPy lacks its dtype.
        return int(vector.__array_interface__["data"][0])


def host_storage(nbytes: int) -> Storage:
    return storage_over(_host_bytes(nbytes))


def storage_over(memory: Array) -> Storage:
    """Returns a storage that takes over an array of bytes, which nothing else may write to."""
    return Storage(len(memory), memory, address_of(memory))


def storage_of(content: bytes | Array) -> Storage:
    storage = host_storage(len(content))
    storage.host_bytes()[:] = np.frombuffer(content, np.uint8)
    return storage


def borrowed_storage(array: Array, nbytes: int) -> Storage:
    """Returns a storage that shares `nbytes` of a caller's array, starting at its first element."""
    if array.flags.c_contiguous and type(array) is np.ndarray:  # This common case is faster.
        span = array.ravel()
    else:
        itemsize = array.itemsize
        span = np.lib.stride_tricks.as_strided(array, (nbytes // itemsize,), (itemsize,))
    storage = Storage(nbytes, span.view(np.uint8), address_of(span))
    storage.loans, storage.read_only = 1, not array.flags.writeable
    return storage


def out_of_memory(nbytes: int) -> RuntimeError:
    return RuntimeError(f"not enough memory: cannot allocate {nbytes:,} bytes")


# Each of these functions empties a backend's cache of unused host memory.
host_caches: list[Callable[[], None]] = []


def retry_without_caches(function: Callable[..., Result], *args: Any) -> Result:
    """Calls `function`. If it runs out of memory, empties the host caches and calls it again.

    The function must have no side effects.
    """
    try:
        return function(*args)
    except MemoryError:
        for empty in host_caches:
            empty()
    return function(*args)


def _host_bytes(nbytes: int) -> Array:
    try:
        return retry_without_caches(np.empty, nbytes, np.uint8)
    except MemoryError:
        raise out_of_memory(nbytes) from None
