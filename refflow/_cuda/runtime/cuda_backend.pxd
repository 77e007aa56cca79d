cimport cython

from refflow._cuda.runtime.driver cimport gpu
from refflow._cuda.runtime.launch cimport Launcher
from refflow._cuda.runtime.memo cimport Memo
from refflow._cuda.runtime.residency cimport gpu_for, new_tensor
from refflow.core.dispatch.backend cimport Backend, current_backend
from refflow.core.dispatch.call cimport Call, describe, flatten, hashable
from refflow.core.state cimport ProcessState
from refflow.core.tensor.base cimport TensorBase
from refflow.core.tensor.metadata cimport TensorMeta

cdef ProcessState process

cdef class Cuda(Backend):
    cdef public Memo memo

    cpdef TensorBase allocate(self, TensorMeta meta)
    @cython.locals(launcher=Launcher)
    cpdef bint run(self, primitive, list results, tuple operands, dict attributes)
    cpdef find(self, Call call)
    @cython.locals(metas=tuple, at=Py_ssize_t, meta=TensorMeta)
    cpdef make(self, Call call)
