cdef class dtype:
    cdef public object name
    cdef readonly object category
    cdef readonly long long itemsize, code
    cdef readonly bint is_floating_point, is_complex, is_inexact, is_signed, in_numpy
    cdef object _numpy
