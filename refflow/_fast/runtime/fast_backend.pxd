cimport cython

from refflow._fast.runtime.allocator cimport allocate
from refflow._fast.runtime.message cimport CKernel
from refflow.core.dispatch.backend cimport Backend
from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.tensor.base cimport TensorBase

cdef class Fast(Backend):
    cpdef TensorBase allocate(self, TensorMeta meta)
    cpdef TensorBase allocate_on_host(self, TensorMeta meta)
    @cython.locals(kernel=CKernel)
    cpdef bint run(self, primitive, list results, tuple operands, dict attributes)
