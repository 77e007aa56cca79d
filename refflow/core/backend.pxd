cimport cython

from refflow.core.modes cimport ProcessState, current_thread
from refflow.core.call cimport describe, flatten
from refflow.core.layout cimport Layout
from refflow.core.tensor_base cimport TensorBase, wrap

cdef class Backend:
    cdef public object name
    cdef public dict kernels, links
    cdef public bint exact_rng

    cpdef TensorBase allocate(self, Layout layout)
    cpdef TensorBase allocate_on_host(self, Layout layout)
    cpdef bint may_implement(self, primitive)
    cpdef bint run(self, primitive, list results, tuple operands, dict attributes)

cdef dict _undecided
cdef ProcessState process
cdef object CPU

cpdef Backend current_backend()
@cython.locals(operand=TensorBase, layout=Layout)
cpdef Backend backend_for(Layout result, list operands, primitive)
