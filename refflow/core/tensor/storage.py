"""The memory that a tensor and its views share."""

from __future__ import annotations

import ctypes
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from refflow.core.dispatch.capturing import listener

Array = NDArray[Any] | Any  # where a 0-d array is due, NumPy hands back one of its scalars


class Remote(Protocol):
    """A storage's bytes on a GPU."""

    address: int
    is_lent: bool  # whether another library can reach them, and so write to them unseen

    def download(self, destination: Array, writes: int) -> None: ...


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for a tensor, even with the cache emptied. The process can go on."""


class Region:
    """Owns host memory that NumPy did not allocate. `np.asarray` of it keeps it alive."""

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


class Counter:
    """Counts the in-place writes that autograd must notice. Views share one."""

    __slots__ = ("version",)

    version: int


def new_counter() -> Counter:
    counter = Counter.__new__(Counter)
    counter.version = 0
    return counter


class Storage:
    """A run of bytes, on the host, on a GPU or on both."""

    __slots__ = (
        "__weakref__",
        "address",  # of the bytes on the host; 0 while they are not there
        "bytes",  # the same memory as an array of uint8, or None
        "donor",  # after it has grown, the storage whose memory it took over
        "loans",  # how many NumPy arrays can reach the memory, and so write to it unseen
        "mark",  # what a capture knows of it, or None
        "nbytes",
        "read_only",
        "remote",  # the copy on a GPU, or None
        "writes",  # counts every write, also those that version counters overlook
    )
    mark: Any
    donor: Storage | None

    def __init__(self, nbytes: int, bytes: Array | None = None, address: int = 0) -> None:
        self.initialize(nbytes, bytes, address)

    def initialize(self, nbytes: int, bytes: Array | None, address: int) -> None:
        """An allocator calls this on a storage from `__new__`, which spares it `__init__`."""
        self.nbytes = nbytes
        self.bytes: Any = bytes
        self.address = address
        self.remote: Remote | None = None
        self.mark = self.donor = None
        self.writes = self.loans = 0
        self.read_only = False

    def to_host(self) -> int:
        """Makes `bytes` current and returns its address: `storage.address or storage.to_host()`."""
        if not self.address:
            if self.remote is None:
                raise NotImplementedError("a tensor on the meta device has no values")
            arrived = _host_bytes(self.nbytes)
            self.remote.download(arrived, self.writes)
            self.bytes = arrived
            if self.remote.is_lent:  # the copy is good for this look only
                return int(arrived.ctypes.data)
            self.address = arrived.ctypes.data
        return self.address

    def leave_host(self) -> None:
        """Drops the host's copy, because the GPU is about to change its own."""
        self.bytes, self.address = None, 0

    def adopt(self, donor: Storage) -> None:
        """Takes over the memory and the size of a storage that no tensor will use again."""
        self.leave_host()
        self.donor = donor
        self.nbytes, self.bytes, self.address = donor.nbytes, donor.bytes, donor.address
        self.remote, self.writes = donor.remote, max(self.writes, donor.writes) + 1
        self.read_only = False

    def host_bytes(self) -> Array:
        """The bytes for a brief look. The array does not keep the storage alive: see `lend`."""
        if capture := listener():
            capture.looked_at(self)
        self.to_host()
        assert self.bytes is not None
        return self.bytes[: self.nbytes]

    def lend(self) -> Array:
        """The bytes as an array that may be kept, and that pins the storage to the host."""
        return np.asarray(_Loan(self))

    @property
    def owner(self) -> object:
        """The `Region` that the host's bytes are, if they are one."""
        return getattr(self.bytes, "base", None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        if not (self.address or self.remote):
            return Storage(self.nbytes)
        return storage_of(self.host_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return storage_of, (self.host_bytes().tobytes(),)


class _Loan:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        storage.loans += 1
        self.memory = storage.host_bytes()  # it must outlast a move to shared memory
        self.__array_struct__ = self.memory.__array_struct__

    def __del__(self) -> None:
        self.storage.loans -= 1
        self.storage.writes += 1  # for all that we know


def address_of(vector: Any) -> int:
    try:  # a fifth of the cost of the usual way
        return ctypes.addressof(ctypes.c_char.from_buffer(vector))
    except (TypeError, ValueError):  # it is read-only, empty, or of a dtype that NumPy lacks
        return int(vector.ctypes.data)


def host_storage(nbytes: int) -> Storage:
    return storage_over(_host_bytes(nbytes))


def storage_over(memory: Array) -> Storage:
    """A storage that takes over an array of bytes, which nobody else will write to."""
    return Storage(len(memory), memory, address_of(memory))


def storage_of(content: bytes | Array) -> Storage:
    storage = host_storage(len(content))
    storage.host_bytes()[:] = np.frombuffer(content, np.uint8)
    return storage


def borrowed_storage(array: Array, nbytes: int) -> Storage:
    """A storage over the `nbytes` that start at the first element of somebody else's array."""
    if array.flags.c_contiguous and type(array) is np.ndarray:  # the usual case, and quicker
        span = array.ravel()
    else:
        itemsize = array.itemsize
        span = np.lib.stride_tricks.as_strided(array, (nbytes // itemsize,), (itemsize,))
    storage = Storage(nbytes, span.view(np.uint8), address_of(span))
    storage.loans, storage.read_only = 1, not array.flags.writeable
    return storage


def out_of_memory(nbytes: int) -> RuntimeError:
    return RuntimeError(f"not enough memory: cannot allocate {nbytes:,} bytes")


def _host_bytes(nbytes: int) -> Array:
    try:
        return np.empty(nbytes, np.uint8)
    except MemoryError:
        raise out_of_memory(nbytes) from None
