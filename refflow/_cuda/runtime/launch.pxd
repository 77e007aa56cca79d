cimport cython

from refflow._cuda.runtime.driver cimport LaunchState, three
from refflow._cuda.runtime.memory cimport Pool, pool_of
from refflow._cuda.runtime.residency cimport DeviceCopy, gpu_for, is_uploaded
from refflow.core.tensor.base cimport TensorBase
from refflow.core.tensor.storage cimport Storage

@cython.final
cdef class Launcher:
    cdef readonly object source, metas, updated, shared_bytes, gpu, argument, handle
    cdef readonly tuple grid, block
    cdef readonly bytes constants
    cdef readonly Pool pool
    cdef readonly Py_ssize_t results, numbers_from
    cdef readonly bint can_fail

    @cython.locals(lane=LaunchState, fields=list, at=Py_ssize_t, numbers=cython.ulonglong, tensor=TensorBase, storage=Storage, copy=DeviceCopy, grid=tuple, block=tuple)
    cpdef run(self, tuple tensors)

cpdef bint is_host_number(TensorBase tensor)
cpdef bits_of(TensorBase number)
cpdef bint is_aligned(TensorBase tensor)
