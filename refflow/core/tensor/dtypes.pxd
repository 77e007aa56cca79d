cdef class dtype:
    cdef readonly object name
    cdef readonly object category
    cdef readonly long long itemsize, code
    cdef readonly bint is_floating_point, is_complex, is_inexact, is_narrow, is_signed, in_numpy
    cdef object _numpy
