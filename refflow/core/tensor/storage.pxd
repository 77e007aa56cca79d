cimport cython

from refflow.core.state cimport ThreadState, current_thread

@cython.final
@cython.freelist(32)
cdef class Counter:
    cdef object __weakref__
    cdef public long long version
    cdef public bint is_inference

@cython.locals(counter=Counter)
cpdef Counter new_counter()

cdef long long _created
cdef list open_queues

cpdef long long next_serial()

@cython.no_gc
cdef class Storage:
    cdef object __weakref__
    cdef public long long address, nbytes, loans, writes, serial
    cdef public bint read_only
    cdef public object bytes, remote, mark, donor

    cpdef int initialize(self, long long nbytes, object bytes, long long address) except -1
