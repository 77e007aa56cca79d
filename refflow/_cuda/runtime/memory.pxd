cimport cython

@cython.locals(step=cython.longlong)
cpdef long long size_class(long long nbytes)

@cython.final
cdef class Pool:
    cdef public object gpu, _lock
    cdef public long long allocated, peak_allocated, reserved, peak_reserved, retries, refusals
    cdef public dict free_lists, recorders, _arenas
    cdef public list returning
    cdef public bint _can_map

cpdef pop_block(free_list)
cpdef Pool pool_of(gpu)

@cython.no_gc
cdef class Buffer:
    cdef public long long address, nbytes, size
    cdef public object free_list
    cdef public Pool pool
