cimport cython

from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.tensor.base cimport TensorBase

cpdef int check_writable(TensorBase target) except -1
@cython.locals(meta=TensorMeta)
cpdef int check_destination(TensorBase target, operands) except -1
cpdef bint spans_overlap(TensorBase a, TensorBase b)
cdef bint _same_elements(TensorBase a, TensorBase b)
