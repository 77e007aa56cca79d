cimport cython

from refflow.core.layout cimport Layout
from refflow.core.primitive cimport Primitive
from refflow.core.storage cimport Storage
from refflow.core.tensor_base cimport TensorBase

cdef int _HEADER_WORDS, _DONE, _DECLINED
cdef object _run_message
cdef list _spare

@cython.final
cdef class Message:
    cdef long long[::1] words
    cdef double[::1] reals
    cdef readonly object buffer, address
    cdef readonly Py_ssize_t length
    cdef Py_ssize_t capacity
    cdef list held
    cdef bint is_supported

    cdef void reserve(self, Py_ssize_t count)
    cdef void add(self, long long word)
    cdef void add_tensors(self, operand, bint takes_empty)
    @cython.locals(layout=Layout, storage=Storage)
    cdef void add_tensor(self, TensorBase tensor, bint takes_empty)
    @cython.locals(start=Py_ssize_t)
    cdef void add_attribute(self, value)
    cdef int add_items(self, items) except -1

cdef class CKernel:
    cdef readonly object entry, variants, attributes
    cdef bint takes_empty
    cdef public long long entry_address, variants_address

    @cython.locals(message=Message, status=int)
    cpdef bint run(self, Primitive primitive, list results, tuple operands, dict attributes, bint dry_run=*)
    cpdef bint encode(self, Message message, Primitive primitive, list results, tuple operands, dict attributes, bint dry_run)
