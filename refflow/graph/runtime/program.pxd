cimport cython

from refflow.core.dispatch.backend cimport Backend
from refflow.core.tensor.base cimport TensorBase, wrap
from refflow.core.tensor.metadata cimport TensorMeta

@cython.final
cdef class Program:
    cdef readonly object graph
    cdef readonly list precomputed, constants, allocations, outputs, written_inputs, stages

    @cython.locals(frame=list, storages=list, backend=Backend, meta=TensorMeta, tensor=TensorBase)
    cpdef list run(self, list inputs)
