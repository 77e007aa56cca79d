cimport cython

from refflow.core.tensor.base cimport TensorBase
from refflow.core.tensor.storage cimport Storage

@cython.final
cdef class Listing:
    cdef list _slots, _buffers
    cdef object _messages

    @cython.locals(storages=list, bases=list, tensor=TensorBase, storage=Storage)
    cpdef Py_ssize_t run(self, list tensors, Py_ssize_t first)
