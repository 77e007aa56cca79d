cimport cython

from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.tensor.storage cimport Storage
from refflow.core.tensor.base cimport TensorBase, wrap

cdef long long _large_bytes
cdef list _small_lists

@cython.final
@cython.no_gc
cdef class Block:
    cdef readonly object bytes
    cdef readonly long long address, size
    cdef readonly list free_list
    cdef public int idle_seconds
    cdef object pages

@cython.final
@cython.no_gc
cdef class CachedStorage(Storage):
    cdef public Block block

@cython.locals(step=cython.longlong)
cpdef long long size_class(long long nbytes)
@cython.locals(nbytes=cython.longlong, free_list=list, block=Block, storage=CachedStorage)
cpdef TensorBase allocate(TensorMeta meta)
@cython.locals(size=cython.longlong)
cdef int _give_back(Block block) except -1
