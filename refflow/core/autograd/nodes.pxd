cimport cython

from refflow.core.tensor.metadata cimport TensorMeta, same_ints
from refflow.core.tensor.base cimport TensorBase

cdef class Node:
    cdef object __weakref__
    cdef public tuple inputs
    cdef public object order, hooks

    cdef int connect(self, tuple inputs) except -1

cdef class AccumulateGrad(Node):
    cdef public object _leaf, accumulated

@cython.locals(found=TensorMeta)
cpdef unbroadcast(TensorBase grad, TensorMeta meta)
