cimport cython

from refflow.core.state cimport ProcessState

cdef ProcessState process

@cython.final
cdef class Memo:
    cdef public long long capacity, nbytes, _newer_bytes
    cdef public object determinism, tf32
    cdef dict _newer, _older

    cpdef get(self, key)
    @cython.locals(size=cython.longlong)
    cpdef put(self, key, kernel, Py_ssize_t tensors)
