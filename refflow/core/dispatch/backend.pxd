cimport cython

from refflow.core.state cimport ProcessState, current_thread
from refflow.core.dispatch.call cimport describe, flatten
from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.tensor.base cimport TensorBase, wrap

cdef class Backend:
    cdef public object name
    cdef public dict kernels, links
    cdef public bint exact_rng

    cpdef TensorBase allocate(self, TensorMeta meta)
    cpdef TensorBase allocate_on_host(self, TensorMeta meta)
    cpdef bint may_implement(self, primitive)
    cpdef bint run(self, primitive, list results, tuple operands, dict attributes)

cdef dict _pending
cdef ProcessState process
cdef object CPU

cpdef Backend current_backend()
@cython.locals(operand=TensorBase, meta=TensorMeta)
cpdef Backend backend_for(TensorMeta result, list operands, primitive)
