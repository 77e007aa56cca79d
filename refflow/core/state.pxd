cimport cython

from refflow._compiled.system cimport thread_id

@cython.final
cdef class ProcessState:
    cdef public object backend, default_device, default_dtype, determinism, gpu, tf32

@cython.final
cdef class ThreadState:
    cdef unsigned long long owner
    cdef public tuple function_modes, primitive_modes, autocast, packers
    cdef public bint grad_enabled, inference, overrides
    cdef public object backend, gpu, exact_rng, queue

@cython.final
cdef class _CurrentThread:
    pass

cdef ThreadState _last_used

@cython.locals(caller=cython.ulonglong)
cpdef ThreadState current_thread()
cpdef bint is_grad_enabled()
