cimport cython

from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.tensor.base cimport TensorBase

@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Call:
    cdef readonly object primitive, attributes
    cdef readonly tuple results, operands

    @cython.locals(position=Py_ssize_t)
    cpdef list parameter_positions(self)
    @cython.locals(taken=Py_ssize_t)
    cpdef list group(self, flat)

@cython.locals(call=Call)
cpdef Call describe(primitive, results, tuple operands, attributes)
@cython.locals(tensor=TensorBase, at=Py_ssize_t)
cpdef tuple metas_of(values)
cpdef list flatten(grouped)
cpdef hashable(value)
