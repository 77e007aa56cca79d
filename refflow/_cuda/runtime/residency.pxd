cimport cython

from refflow._cuda.runtime.driver cimport LaunchState, gpu_of
from refflow._cuda.runtime.memory cimport Buffer, Pool, pool_of, pop_block, size_class
from refflow.core.tensor.base cimport TensorBase, wrap
from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.tensor.storage cimport Storage

@cython.no_gc
cdef class DeviceCopy(Buffer):
    cdef public bint is_blank, is_lent
    cdef public object uploaded_at

@cython.locals(pool=Pool, copy=DeviceCopy, storage=Storage, nbytes=cython.longlong, size=cython.longlong, allocated=cython.longlong)
cpdef TensorBase new_tensor(TensorMeta meta)
@cython.locals(meta=TensorMeta)
cpdef gpu_for(metas)
cpdef bint is_uploaded(Storage storage)
