cimport cython

@cython.locals(stack=tuple)
cpdef call_mode(func, overloaded, args, kwargs)
cpdef list overloaded_args(values)
cdef void _find_overloaded(values, list found)
