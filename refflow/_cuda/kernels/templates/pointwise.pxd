cimport cython

from refflow._cuda.kernels.templates cimport loops
from refflow._cuda.kernels.templates.loop_nests cimport Loop, in_memory_order
from refflow._cuda.runtime.launch cimport Launcher
from refflow.core.tensor.metadata cimport TensorMeta

@cython.final
cdef class Pointwise:
    cdef readonly object name, operands, formula, outputs
    cdef readonly bint divides, takes_complex, is_special, reads_conjugates
    cdef dict _sources

    @cython.locals(types=list, meta=TensorMeta)
    cpdef make(self, tuple metas, dict attributes)
    @cython.locals(walk=list, count=cython.longlong, lanes=cython.longlong, packs=cython.longlong, work=cython.longlong)
    cpdef Launcher launcher(self, metas, types, dict attributes, failure=*, bint only_checks=*)

@cython.locals(inner=Loop, outer=Loop, at=Py_ssize_t, widest=cython.longlong, lanes=cython.longlong, step=cython.longlong)
cdef long long _lanes(list walk, metas) except -1
