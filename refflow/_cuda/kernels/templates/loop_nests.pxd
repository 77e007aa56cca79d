cimport cython

from refflow.core.tensor.metadata cimport TensorMeta

@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Loop:
    cdef readonly object size
    cdef readonly tuple strides

@cython.locals(found=list, strides=list, dim=Py_ssize_t, own=Py_ssize_t, meta=TensorMeta)
cpdef list loops_of(shape, metas)
@cython.locals(first=TensorMeta, every_dim=list, merged=list)
cpdef list in_memory_order(metas)
@cython.locals(at=Py_ssize_t)
cpdef bint continues(Loop inner, Loop outer)
@cython.locals(merged=list, loop=Loop)
cpdef list coalesce_dims(loops)
