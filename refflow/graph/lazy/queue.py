# cython: overflowcheck=False
"""The queue of one call of a compiled function. Every primitive of that call passes through `add`.

Queueing a call and running it at once give the same results, so `add` is free to choose. It runs a
call at once if that is needed to behave as eager code does, or if queueing would not pay:

- It draws random numbers or communicates, so that generators and peers see eager's order.
- It may raise because of its values, and those cannot be checked now.
- It uses memory that NumPy or another library can reach.
- It computes indices from known values, so that the calls which use them can be checked.
- Its shapes were not seen in a recent call of the function. The stretches between such calls, as
  around the attention over a growing cache, then form segments that do recur.

A call that runs at once flushes the queue only if the two concern the same memory.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any

from refflow.core.dispatch.call import describe, flatten, hashable
from refflow.core.dispatch.queues import BYPASS, CONSTANT, DECOMPOSE, RUN_NOW, TAKEN
from refflow.core.interop import arrays
from refflow.core.state import current_thread
from refflow.core.tensor import dtypes
from refflow.core.tensor.base import TensorBase, wrap
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Storage, next_serial
from refflow.graph.ir.value_errors import index_ranges, may_raise
from refflow.graph.lazy.segment import INPUT, OUTPUT, TEMPORARY, WEIGHT, Segment

if TYPE_CHECKING:
    from refflow.core.dispatch.backend import Backend
    from refflow.core.dispatch.call import Call
    from refflow.core.dispatch.primitive import Primitive
    from refflow.core.tensor import Tensor
    from refflow.graph.lazy.function import Compiled

RECENT_CALLS = 8  # A signature is worth queueing if one of so many earlier calls had it too.
MAX_SIGNATURES = 1 << 14  # A function remembers at most this many.
MAX_CALLS = 1 << 13  # A segment ends after this many calls.
MAX_HELD_BYTES = 1 << 30  # A segment keeps at most this much of its new inputs alive.
MAX_RESULT_BYTES = 1 << 32  # A larger allocation may well fail, and must then do so at its line.
MAX_SNAPSHOT_BYTES = 1 << 20  # An operand that NumPy shares is copied up to this size.
MAX_SCANNED_INDICES = 256  # NumPy checks more than this faster than a loop does.

_UNKNOWN, _QUEUEABLE, _NO_KERNEL, _IMMEDIATE = range(4)
_MASK, _MULTIPLIER = (1 << 61) - 1, 0x1F3D5B79A7C15
_VARIES = object()
_INT64 = dtypes.int64


class Signature:
    """What a function remembers of one primitive with certain shapes, strides and attributes.

    Signatures are told apart only by a hash. A collision can cost time, but never changes a result.
    """

    __slots__ = ("is_recent", "last_call", "may_raise", "primitive", "status")

    def __init__(self, primitive: Primitive) -> None:
        self.primitive, self.status, self.may_raise = primitive, _UNKNOWN, False
        self.last_call, self.is_recent = -RECENT_CALLS - 1, False


class History:
    """What the queues of one function have learned from its earlier calls."""

    def __init__(self) -> None:
        self.signatures: dict[int, Signature] = {}
        self.numbers: dict[int, Any] = {}  # The bytes of each Python number, or `_VARIES`.
        self.calls = 0
        self.first_serial = 0  # Storages with a lower serial existed before the last call.


class PendingStorage(Storage):
    """The storage of a queued result. It gets its memory when its segment runs."""

    __slots__ = ("queue", "slot")
    queue: SegmentQueue | None
    slot: int

    def to_host(self) -> int:
        if self.queue is None and not self.address and self.remote is None:
            raise RuntimeError("this tensor was never computed, because of an earlier error")
        return Storage.to_host(self)


class SegmentQueue:
    """Implements `Queue`. A compiled class cannot inherit from that plain one."""

    def __init__(self, owner: Compiled, history: History, arguments: tuple[Any, ...]) -> None:
        self.owner, self.history, self.forbids_breaks = owner, history, owner.fullgraph
        history.calls += 1
        self.call_number, self.old_serials = history.calls, history.first_serial
        history.first_serial = next_serial()
        self.arguments = {x._storage for x in arguments if isinstance(x, TensorBase)}
        self.is_training = self.is_flushing = False
        self.calls_seen = self.segments_run = 0
        self.broken_at: str | None = None  # Why a segment ended, if that was forbidden.
        self.lock = threading.RLock()  # Another thread may need to flush this queue.
        self._start_segment()

    def _start_segment(self) -> None:
        self.segment = Segment()
        self.frame: list[Any] = []  # For each slot, a tensor, or a weak reference to a result.
        self.input_slots: dict[Storage, int] = {}
        self.written_inputs: set[Storage] = set()
        self.held_bytes = 0

    # Deciding whether to queue a call

    def add(
        self,
        primitive: Primitive,
        backend: Backend,
        outputs: list[Any],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        written: list[Tensor],
    ) -> int:
        if self.broken_at is not None:
            self.owner.raise_break(self.broken_at)
        if current_thread().primitive_modes:  # Such a mode must see each kernel run.
            self.flush()
            return RUN_NOW
        if primitive.effect is not None or primitive.only_allocates:
            return RUN_NOW
        self.calls_seen += 1
        flat, attribute_key = flatten(operands), hashable(attributes) if attributes else None
        try:
            fingerprint = _mix(_mix(hash(primitive), hash(backend)), hash(attribute_key))
        except TypeError:
            return RUN_NOW
        for output in outputs:
            if type(output) is TensorMeta:
                fingerprint = _mix_meta(fingerprint, output)
            else:
                fingerprint = self._mix_tensor(fingerprint, output)
        for operand in flat:
            fingerprint = self._mix_tensor(fingerprint, operand)
            if operand._needs_grad() and current_thread().grad_enabled:
                self.is_training = True

        signature = self._signature(fingerprint, primitive)
        if not signature.is_recent and not self.forbids_breaks:
            return RUN_NOW
        call = describe(primitive, outputs, operands, attributes)
        if signature.status == _UNKNOWN:
            signature.status, signature.may_raise = _status_of(call, backend), may_raise(call)
        if signature.status != _QUEUEABLE:
            return DECOMPOSE if signature.status == _NO_KERNEL else RUN_NOW
        if signature.may_raise and not self._cannot_raise(call, backend, flat):
            return RUN_NOW
        result = call.results[0]
        if result.dtype is _INT64 and backend.name != "cuda" and self._are_ready(flat):
            return RUN_NOW
        if not self._detach_from_numpy(flat, written, result):
            return RUN_NOW

        with self.lock:
            self._record(call, backend, attribute_key, fingerprint, outputs, flat, written)
        if len(self.segment.calls) >= MAX_CALLS or self.held_bytes > MAX_HELD_BYTES:
            self.flush()
        return TAKEN

    def _mix_tensor(self, fingerprint: int, tensor: Tensor) -> int:
        """Mixes in a tensor's metadata and offset, so that a moving slice is a new signature.

        In a storage from before this call, it is counted from the segment's first use.
        """
        storage, offset = tensor._storage, tensor._offset
        if storage.serial < self.history.first_serial:
            slot = self.input_slots.get(storage)
            first_use = tensor if slot is None else self.frame[slot]
            offset -= first_use._offset
        return _mix(_mix_meta(fingerprint, tensor._desc), offset)

    def _signature(self, fingerprint: int, primitive: Primitive) -> Signature:
        signatures = self.history.signatures
        signature = signatures.get(fingerprint)
        if signature is None or signature.primitive is not primitive:
            if len(signatures) >= MAX_SIGNATURES:
                self._forget_old_signatures()
            signature = signatures[fingerprint] = Signature(primitive)
        if signature.last_call < self.call_number:
            signature.is_recent = self.call_number - signature.last_call <= RECENT_CALLS
            signature.last_call = self.call_number
        return signature

    def _forget_old_signatures(self) -> None:
        signatures = self.history.signatures
        for fingerprint, signature in list(signatures.items()):
            if not signature.is_recent or self.call_number - signature.last_call > RECENT_CALLS:
                signatures.pop(fingerprint, None)
        if len(signatures) > MAX_SIGNATURES // 2:
            signatures.clear()

    def _cannot_raise(self, call: Call, backend: Backend, flat: list[Tensor]) -> bool:
        """Whether a call that takes indices may wait, because they are known to be in range."""
        ranges = index_ranges(call)
        if ranges is None:
            return False
        if backend.name == "cuda":  # A GPU reports a bad index late in eager code too.
            return not backend.draws_exactly
        for position, start, stop, ignored in ranges:
            index = flat[position]
            if not self._are_ready([index]) or not _is_in_range(index, start, stop, ignored):
                return False
        return True

    def _detach_from_numpy(self, flat: list[Tensor], written: list[Tensor], result: Any) -> bool:
        """Replaces by copies the operands that could change unseen, if that is cheap enough."""
        for tensor in written:
            if _is_lent(tensor._storage):
                return False
        for at in range(len(flat)):
            tensor = flat[at]
            if _is_lent(tensor._storage):
                if tensor._desc.nbytes > max(MAX_SNAPSHOT_BYTES, result.nbytes):
                    return False
                flat[at] = _snapshot(tensor)
        return True

    def _is_pending(self, storage: Storage) -> bool:
        if type(storage) is not PendingStorage:
            return False
        pending: Any = storage
        return pending.queue is self

    def _are_ready(self, tensors: list[Tensor]) -> bool:
        """Whether no queued call writes to these tensors' storages."""
        for tensor in tensors:
            if self._is_pending(tensor._storage) or tensor._storage in self.written_inputs:
                return False
        return True

    # Recording a call

    def _record(
        self,
        call: Call,
        backend: Backend,
        attribute_key: Any,
        fingerprint: int,
        outputs: list[Any],
        flat: list[Tensor],
        written: list[Tensor],
    ) -> None:
        segment = self.segment
        for tensor in written:
            if not self._is_pending(tensor._storage):
                self.written_inputs.add(tensor._storage)
        for at in range(len(outputs)):
            if type(outputs[at]) is TensorMeta:
                outputs[at] = self._new_result(outputs[at])
            self._record_place(outputs[at], 0)
        for at in range(len(flat)):
            self._record_place(flat[at], _mix(_mix(fingerprint, self.calls_seen), at))
        segment.fingerprint = _mix(segment.fingerprint, fingerprint)
        segment.calls.append(call)
        segment.backends.append(backend)
        segment.attribute_keys.append(attribute_key)

    def _new_result(self, meta: TensorMeta) -> Tensor:
        storage = PendingStorage.__new__(PendingStorage)
        storage.initialize(meta.nbytes, None, 0)
        storage.queue, storage.slot = self, self._new_slot(TEMPORARY, weakref.ref(storage))
        return wrap(storage, 0, meta)

    def _new_slot(self, kind: Any, content: Any) -> int:
        self.segment.kinds.append(kind)
        self.frame.append(content)
        return len(self.frame) - 1

    def _record_place(self, tensor: Tensor, site: int) -> None:
        """Records a tensor's slot and offset. `site` identifies this operand in the function."""
        storage, offset, segment = tensor._storage, tensor._offset, self.segment
        if self._is_pending(storage):
            pending: Any = storage
            slot = pending.slot
        elif storage in self.input_slots:
            slot = self.input_slots[storage]
            first_use = self.frame[slot]
            offset -= first_use._offset
        else:
            first_use, offset = wrap(storage, offset, tensor._desc), 0
            number = self._fixed_number(tensor, site) if storage.mark is CONSTANT else None
            if number is not None:
                slot = self._new_slot(number, first_use)
            else:
                slot = self._new_slot(WEIGHT if self._is_weight(storage) else INPUT, first_use)
                self.input_slots[storage] = slot
        segment.places.append(slot)
        segment.places.append(offset)
        segment.fingerprint = _mix(segment.fingerprint, slot)

    def _fixed_number(self, tensor: Tensor, site: int) -> bytes | None:
        """Returns the bytes of a Python number that has never changed at this site, or None.

        Such a number is a constant of the graph. One that varies, like a step count, is an input.
        """
        storage, numbers = tensor._storage, self.history.numbers
        if not storage.address or tensor._offset or storage in self.written_inputs:
            return None
        number: bytes = storage.bytes[: storage.nbytes].tobytes()
        if len(numbers) >= MAX_SIGNATURES:
            numbers.clear()
        if numbers.setdefault(site, number) == number:
            return number
        numbers[site] = _VARIES
        return None

    def _is_weight(self, storage: Storage) -> bool:
        """Guesses whether an input will stay the same. A wrong guess only costs time."""
        if storage.serial >= self.old_serials:
            self.held_bytes += storage.nbytes
            return False
        if self.is_training or type(storage.mark) is str or storage in self.arguments:
            return False
        is_unchanged = storage.mark is None or storage.mark == storage.writes
        storage.mark = storage.writes
        return bool(is_unchanged)

    # Flushing

    def before_kernel(self, read: list[Tensor], written: list[Tensor]) -> None:
        if not self._are_ready(read):
            self.flush()
        for tensor in written:
            if self._is_pending(tensor._storage) or tensor._storage in self.input_slots:
                self.flush()

    def before_host_access(self, storage: Storage) -> None:
        if self._is_pending(storage) or storage in self.written_inputs:
            self.end_segment("reads a tensor's values in Python")
        elif storage in self.input_slots:  # Python may be about to write to it.
            self.flush()

    def end_segment(self, reason: str) -> None:
        """Flushes because of something that the user's code does."""
        own: Any = current_thread().queue
        if self.forbids_breaks and own is self and self.segment.calls:
            self.broken_at = self.owner.describe_break(reason)
        self.flush()

    def note_side_effect(self, description: str) -> None:
        """Does nothing, because the Python runs in every call, and so do its side effects."""

    def flush(self) -> None:
        state = current_thread()
        with self.lock:
            if self.is_flushing or not self.segment.calls:
                return
            outer = state.queue, state.primitive_modes
            state.queue, state.primitive_modes, self.is_flushing = BYPASS, (), True
            results = self._live_results()
            try:
                storages = self.owner.run_segment(self.segment, self.frame, self.segments_run)
                for at in range(len(results)):
                    results[at].adopt(storages[at])
            finally:
                for pending in results:
                    pending.queue = None
                self._start_segment()
                self.segments_run += 1
                (state.queue, state.primitive_modes), self.is_flushing = outer, False

    def _live_results(self) -> list[Any]:
        """Marks the results that are still referred to as outputs, and returns their storages."""
        segment, results = self.segment, []
        for slot in range(len(self.frame)):
            if segment.kinds[slot] is TEMPORARY:
                storage, self.frame[slot] = self.frame[slot](), None
                if storage is not None:
                    segment.kinds[slot] = OUTPUT
                    results.append(storage)
            segment.fingerprint = _mix(segment.fingerprint, hash(segment.kinds[slot]))
        return results


def _mix(fingerprint: int, number: int) -> int:
    """Mixes a number into a hash, with the same result in Python's integers and in 64 bits."""
    mixed = ((fingerprint ^ number) * _MULTIPLIER) & _MASK
    return mixed ^ (mixed >> 29)


def _mix_meta(fingerprint: int, meta: TensorMeta) -> int:
    fingerprint = _mix(_mix(fingerprint, meta.dtype.code), meta.ndim)
    for dim in range(meta.ndim):
        fingerprint = _mix(_mix(fingerprint, meta.shape[dim]), meta.strides[dim])
    return fingerprint


def _status_of(call: Call, backend: Backend) -> int:
    if backend.name == "meta" or call.is_empty:
        return _IMMEDIATE
    for meta in call.results:
        if meta.nbytes > MAX_RESULT_BYTES:
            return _IMMEDIATE
    if backend.find(call) is not None:
        return _QUEUEABLE
    if call.primitive.is_decomposition:
        return _NO_KERNEL
    return _IMMEDIATE if backend.name == "cuda" else _QUEUEABLE  # A round trip may warn or raise.


def _is_lent(storage: Storage) -> bool:
    return storage.loans > 0 or (storage.remote is not None and storage.remote.is_lent)


def _snapshot(tensor: Tensor) -> Tensor:
    state = current_thread()
    outer = state.queue, state.function_modes
    try:
        state.queue, state.function_modes = BYPASS, ()
        return tensor._alias()._snapshot()
    finally:
        state.queue, state.function_modes = outer


def _is_in_range(index: Tensor, start: int, stop: int, ignored: int) -> bool:
    meta, storage = index._desc, index._storage
    if not storage.address or meta.neg:
        return False
    values = arrays.laid_over(storage.bytes, index._offset, meta)
    if meta.numel > MAX_SCANNED_INDICES:
        return bool((((start <= values) & (values < stop)) | (values == ignored)).all())
    for value in values.ravel().tolist():
        if not start <= value < stop and value != ignored:
            return False
    return True
