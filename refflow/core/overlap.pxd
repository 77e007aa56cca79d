cimport cython

from refflow.core.layout cimport Layout
from refflow.core.tensor_base cimport TensorBase

cpdef void check_writable(TensorBase target)
@cython.locals(layout=Layout)
cpdef void check_destination(TensorBase target, operands)
cpdef bint spans_meet(TensorBase a, TensorBase b)
cdef bint _same_elements(TensorBase a, TensorBase b)
