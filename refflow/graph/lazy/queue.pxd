cimport cython

from refflow.core.dispatch.backend cimport Backend
from refflow.core.dispatch.call cimport Call, describe, flatten, hashable
from refflow.core.dispatch.primitive cimport Primitive
from refflow.core.state cimport ThreadState, current_thread
from refflow.core.tensor.base cimport TensorBase, wrap
from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.tensor.storage cimport Storage, next_serial
from refflow.graph.lazy.segment cimport Segment

ctypedef unsigned long long Hash

cdef Hash _MASK, _MULTIPLIER
cdef int _UNKNOWN, _QUEUEABLE, _NO_KERNEL, _IMMEDIATE
cdef object _VARIES, _INT64, BYPASS, CONSTANT, DECOMPOSE, RUN_NOW, TAKEN
cdef object INPUT, OUTPUT, TEMPORARY, WEIGHT

@cython.final
@cython.no_gc
cdef class Signature:
    cdef object primitive
    cdef long long last_call
    cdef int status
    cdef bint is_recent, may_raise

@cython.final
cdef class History:
    cdef readonly dict signatures, numbers
    cdef public long long calls, first_serial

@cython.final
@cython.no_gc
cdef class PendingStorage(Storage):
    cdef public object queue
    cdef Py_ssize_t slot

@cython.final
cdef class SegmentQueue:
    cdef object owner, lock
    cdef History history
    cdef readonly Segment segment
    cdef list frame
    cdef dict input_slots
    cdef set written_inputs, arguments
    cdef long long call_number, old_serials, calls_seen, segments_run, held_bytes
    cdef bint is_training, is_flushing
    cdef readonly bint forbids_breaks
    cdef public object broken_at

    cdef _start_segment(self)
    @cython.locals(flat=list, fingerprint=Hash, operand=TensorBase, signature=Signature, call=Call, result=TensorMeta)
    cpdef add(self, Primitive primitive, Backend backend, list outputs, tuple operands, dict attributes, list written)
    @cython.locals(storage=Storage, offset=cython.longlong, first_use=TensorBase)
    cdef Hash _mix_tensor(self, Hash fingerprint, TensorBase tensor)
    @cython.locals(signatures=dict, signature=Signature)
    cdef Signature _signature(self, Hash fingerprint, primitive)
    @cython.locals(signature=Signature)
    cdef _forget_old_signatures(self)
    cdef bint _cannot_raise(self, Call call, Backend backend, list flat)
    @cython.locals(tensor=TensorBase, at=Py_ssize_t)
    cdef bint _detach_from_numpy(self, list flat, list written, TensorMeta result)
    @cython.locals(pending=PendingStorage)
    cdef bint _is_pending(self, Storage storage)
    @cython.locals(tensor=TensorBase)
    cdef bint _are_ready(self, list tensors)
    @cython.locals(segment=Segment, tensor=TensorBase, at=Py_ssize_t)
    cdef _record(self, Call call, Backend backend, attribute_key, Hash fingerprint, list outputs, list flat, list written)
    @cython.locals(storage=PendingStorage)
    cdef TensorBase _new_result(self, TensorMeta meta)
    cdef Py_ssize_t _new_slot(self, kind, content)
    @cython.locals(
        storage=Storage, offset=cython.longlong, segment=Segment, pending=PendingStorage,
        slot=Py_ssize_t, first_use=TensorBase,
    )
    cdef _record_place(self, TensorBase tensor, Hash site)
    @cython.locals(storage=Storage, numbers=dict)
    cdef _fixed_number(self, TensorBase tensor, Hash site)
    cdef bint _is_weight(self, Storage storage)
    @cython.locals(tensor=TensorBase)
    cpdef before_kernel(self, list read, list written)
    @cython.locals(state=ThreadState, results=list, at=Py_ssize_t, pending=PendingStorage)
    cpdef flush(self)
    @cython.locals(segment=Segment, results=list, slot=Py_ssize_t)
    cdef list _live_results(self)

@cython.locals(mixed=Hash)
cdef Hash _mix(Hash fingerprint, long long number) noexcept
@cython.locals(dim=Py_ssize_t)
cdef Hash _mix_meta(Hash fingerprint, TensorMeta meta)
cdef bint _is_lent(Storage storage)
@cython.locals(meta=TensorMeta, storage=Storage, value=cython.longlong)
cdef bint _is_in_range(TensorBase index, long long start, long long stop, long long ignored)
