cimport cython

@cython.locals(stack=tuple)
cpdef call_mode(func, overloaded, args, kwargs)
cpdef list overloaded_args(values)
@cython.locals(overloaded=list)
cpdef call_overridable(func, operands, tuple args)
cdef int _find_overloaded(values, list found) except -1
