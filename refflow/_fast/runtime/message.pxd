cimport cython

from refflow._compiled.system cimport call_address
from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.dispatch.primitive cimport Primitive
from refflow.core.tensor.storage cimport Storage
from refflow.core.tensor.base cimport TensorBase

cdef int _HEADER_WORDS, _DTYPE_COUNT, _DONE, _DECLINED
cdef long long _RUN_MESSAGE, _BRIEF
cdef list _spare

@cython.final
cdef class Message:
    cdef long long[::1] words
    cdef double[::1] reals
    cdef readonly object buffer
    cdef readonly long long address
    cdef readonly Py_ssize_t length
    cdef Py_ssize_t capacity, arrays, elements
    cdef list held
    cdef bint is_supported, takes_empty, takes_conjugates

    cdef int reserve(self, Py_ssize_t count) except -1
    cdef int _grow(self, Py_ssize_t capacity) except -1
    cdef void add(self, long long word) noexcept
    cdef int add_tensors(self, operand) except -1
    @cython.locals(meta=TensorMeta, storage=Storage)
    cdef int add_tensor(self, TensorBase tensor) except -1
    @cython.locals(at=Py_ssize_t)
    cdef void release(self) noexcept
    @cython.locals(start=Py_ssize_t)
    cdef int add_attribute(self, value) except -1
    cdef int add_items(self, items) except -1

cdef class CKernel:
    cdef readonly object entry, variants, attributes
    cdef bint takes_empty, takes_conjugates
    cdef public long long entry_address, variants_address

    @cython.locals(message=Message, status=int)
    cpdef bint run(self, Primitive primitive, list results, tuple operands, dict attributes, bint dry_run=*)
    @cython.locals(values=tuple)
    cpdef bint encode(self, Message message, Primitive primitive, list results, tuple operands, dict attributes, bint dry_run)
