cimport cython

from refflow._fast.allocator cimport allocate
from refflow._fast.message cimport CKernel
from refflow.core.backend cimport Backend
from refflow.core.layout cimport Layout
from refflow.core.tensor_base cimport TensorBase

cdef class Fast(Backend):
    cpdef TensorBase allocate(self, Layout layout)
    cpdef TensorBase allocate_on_host(self, Layout layout)
    @cython.locals(kernel=CKernel)
    cpdef bint run(self, primitive, list results, tuple operands, dict attributes)
