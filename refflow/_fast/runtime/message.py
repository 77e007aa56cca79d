# cython: boundscheck=False, wraparound=False, initializedcheck=False, overflowcheck=False
"""Calls to C kernels. The arguments are packed as a message of 64-bit words for message.c.

C receives shapes and strides, and plans its own loops, so a new shape costs no more than a known
one.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refflow._compiled.system import call_address
from refflow._fast.runtime import native
from refflow.core.tensor.base import TensorBase
from refflow.core.tensor.metadata import TensorMeta

if TYPE_CHECKING:
    from refflow.core.dispatch.primitive import Primitive
    from refflow.core.tensor import Tensor

_HEADER_WORDS: int = native.lib.HEADER_WORDS
_DTYPE_COUNT: int = native.lib.DTYPE_COUNT
_DONE: int = native.lib.DONE
_DECLINED: int = native.lib.DECLINED
_RUN_MESSAGE = int(native.ffi.cast("uintptr_t", native.ffi.addressof(native.lib, "run_message")))
# A kernel on at most this many elements keeps the GIL, since releasing it would take longer.
_BRIEF = 8192


class CKernel:
    """A kernel whose entry point is a C function.

    `variants` names the exported functions, such as "pointwise_add", that have a version for each
    of several dtypes. The entry point chooses among those versions.

    The kernel receives the primitive's attributes in the order of the primitive's signature. If the
    function `attributes` is given, it first converts them to numbers and sequences of ints. The
    kernel is never given an empty operand unless `takes_empty` is set, nor one with the `conj` bit
    unless `takes_conjugates` is.
    """

    def __init__(
        self,
        entry: str,
        *variants: str,
        attributes: Callable[..., Sequence[Any]] | None = None,
        takes_empty: bool = False,
        takes_conjugates: bool = False,
    ) -> None:
        self.entry, self.variants = entry, variants
        self.attributes, self.takes_empty = attributes, takes_empty
        self.takes_conjugates = takes_conjugates
        self.entry_address = self.variants_address = 0  # They are looked up at the first call.

    def run(
        self,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        dry_run: bool = False,
    ) -> bool:
        """Runs the kernel, or returns False if it declines.

        With `dry_run`, it only reports whether the kernel accepts the call, and computes nothing.
        """
        message = _spare.pop() if _spare else Message()
        if self.encode(message, primitive, results, operands, attributes, dry_run):
            status = call_address(_RUN_MESSAGE, message.address, message.elements <= _BRIEF)
        else:
            status = _DECLINED
        message.release()
        _spare.append(message)
        if status != _DONE and status != _DECLINED:
            raise RuntimeError("not enough memory: a kernel cannot allocate its working space")
        return bool(status == _DONE)

    def encode(
        self,
        message: Message,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        dry_run: bool,
    ) -> bool:
        """Packs the arguments into `message`. Returns False if C cannot take one of the tensors."""
        if not self.entry_address:
            self.variants_address = native.variants_address(self.variants)
            self.entry_address = native.address_of(self.entry)
        message.length, message.is_supported = _HEADER_WORDS, True
        message.arrays = message.elements = 0
        message.takes_empty = message.takes_conjugates = False
        for result in results:
            message.add_tensors(result)
        message.takes_empty, message.takes_conjugates = self.takes_empty, self.takes_conjugates
        for operand in operands:
            message.add_tensors(operand)
        values = primitive.attribute_names
        if self.attributes is None:
            for name in values:
                message.add_attribute(attributes[name])
        else:
            values = tuple(self.attributes(**attributes))
            for value in values:
                message.add_attribute(value)
        message.words[0], message.words[1] = self.entry_address, self.variants_address
        message.words[2], message.words[3] = dry_run, len(results) + len(operands)
        message.words[4], message.words[5] = len(values), message.arrays
        return message.is_supported


class Message:
    """A buffer of words that grows as needed. It keeps alive the storages that it points to."""

    def __init__(self) -> None:
        self.length = self.capacity = self.arrays = self.elements = 0
        self.held: list[Any] = []  # Another thread may replace a tensor's storage while C runs.
        self.is_supported, self.takes_empty, self.takes_conjugates = True, False, False
        self.buffer = array("q")
        self.reserve(256)

    def reserve(self, count: int) -> None:
        if self.length + count > self.capacity:
            self._grow(2 * (self.length + count))

    def _grow(self, capacity: int) -> None:
        self.buffer = self.buffer + array("q", [0]) * (capacity - self.capacity)
        self.words: Any = memoryview(self.buffer)
        self.reals: Any = memoryview(self.buffer).cast("B").cast("d")
        self.address, self.capacity = self.buffer.buffer_info()[0], capacity

    def add(self, word: int) -> None:
        """Appends a word, for which the caller has reserved room."""
        self.words[self.length] = word
        self.length += 1

    def add_tensors(self, operand: Any) -> None:
        """Adds one parameter: a tensor, a list of tensors or None."""
        self.reserve(1)
        if isinstance(operand, TensorBase):
            self.add(1)
            self.add_tensor(operand)
        else:
            self.add(0 if operand is None else len(operand))
            for tensor in operand or ():
                self.add_tensor(tensor)

    def add_tensor(self, tensor: TensorBase) -> None:
        meta, storage = tensor._desc, tensor._storage
        if meta.neg or meta.dtype.is_narrow or not (meta.numel or self.takes_empty):
            self.is_supported = False
        if meta.conj and not self.takes_conjugates:
            self.is_supported = False
        if self.arrays == len(self.held):
            self.held.append(None)
        self.held[self.arrays] = storage
        self.arrays += 1
        self.elements += min(meta.numel, _BRIEF + 1)
        self.reserve(4 + 2 * meta.ndim)
        self.add(storage.address if storage.address else storage.to_host())
        self.add(tensor._offset)
        self.add(meta.dtype.code + _DTYPE_COUNT * meta.conj)
        self.add(meta.ndim)
        for size in meta.shape:
            self.add(size)
        for stride in meta.strides:
            self.add(stride)

    def release(self) -> None:
        for at in range(self.arrays):
            self.held[at] = None

    def add_attribute(self, value: Any) -> None:
        if isinstance(value, (tuple, list)):
            self.reserve(1)
            start = self.length
            self.add(0)
            self.add_items(value)
            self.words[start] = self.length - start - 1
        elif isinstance(value, str):
            self.add_attribute(tuple(value.encode()))
        elif isinstance(value, TensorMeta):
            self.add_attribute(value.strides)
        else:
            self.reserve(3)
            self.add(-1)
            self.add(0 if isinstance(value, float) else value)
            self.reals[self.length] = value
            self.length += 1

    def add_items(self, items: Any) -> None:
        """Appends the items of nested sequences, such as the fields of a `Window`."""
        for item in items:
            if isinstance(item, tuple):
                self.add_items(item)
            else:
                self.reserve(1)
                self.add(item)


# Each call in progress needs its own message. Several are kept, since Python resizes a list each
# time it empties.
_spare = [Message() for _ in range(8)]
