cimport cython

from refflow.core.dispatch.backend cimport Backend
from refflow.core.dispatch.call cimport Call
from refflow.core.dispatch.primitive cimport Primitive
from refflow.core.tensor.base cimport TensorBase, wrap
from refflow.core.tensor.metadata cimport TensorMeta

@cython.final
cdef class Segment:
    cdef readonly list calls, backends, attribute_keys, places, kinds
    cdef public unsigned long long fingerprint

    @cython.locals(at=Py_ssize_t, a=Call, b=Call)
    cpdef bint equals(self, Segment other)
    @cython.locals(
        places=list, last_uses=list, tensors=list, at=Py_ssize_t, position=Py_ssize_t,
        start=Py_ssize_t, call=Call, backend=Backend, meta=TensorMeta, origin=TensorBase,
    )
    cpdef run(self, list frame)

@cython.locals(count=Py_ssize_t, at=Py_ssize_t, primitive=Primitive)
cdef _run_call(Call call, Backend backend, list tensors)
