cimport cython

@cython.final
cdef class LaunchState:
    cdef public object argument, gpu, handle, parameters, pointers
    cdef public dict streams

cdef bint _forked

@cython.locals(lane=LaunchState)
cpdef gpu(index=*)
cpdef gpu_of(device)
cpdef int check_process() except -1
cpdef tuple three(sizes)
