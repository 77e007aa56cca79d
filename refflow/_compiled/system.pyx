"""What `system.py` does, through Python's C API."""

from cpython.type cimport PyType_IsSubtype

cdef extern from "Python.h":
    """
    #define THREAD_ID() (PyThreadState_Get()->id + 1)
    #define NEW_INSTANCE(base, cls, empty) ((PyTypeObject *)(base))->tp_new((PyTypeObject *)(cls), empty, NULL)
    """
    unsigned long long THREAD_ID()
    object NEW_INSTANCE(object base, object cls, tuple empty)

ctypedef int (*Function)(long long) noexcept nogil


cpdef unsigned long long thread_id() noexcept:
    return THREAD_ID()


cpdef new_instance(type base, type cls):
    if not PyType_IsSubtype(cls, base):
        raise TypeError(f"{cls.__name__} is not a subclass of {base.__name__}")
    return NEW_INSTANCE(base, cls, ())


cpdef int call_address(long long function, long long argument, bint is_brief) noexcept:
    cdef int status
    if is_brief:
        return (<Function>function)(argument)
    with nogil:
        status = (<Function>function)(argument)
    return status


cpdef void store_float(long long address, int itemsize, double number) noexcept:
    if itemsize == 4:
        (<float *>address)[0] = <float>number
    else:
        (<double *>address)[0] = number
