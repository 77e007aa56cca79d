cimport cython

from refflow.core.layout cimport Layout, dense_strides, same_ints

@cython.locals(dim=Py_ssize_t, unknown=Py_ssize_t, is_valid=bint, known=object)
cpdef tuple resolve_shape(tuple shape, Layout x)
@cython.locals(dim=Py_ssize_t)
cpdef tuple strides_for(Layout x, tuple shape)
cpdef Layout with_new_dim(Layout x, Py_ssize_t dim)
cpdef Layout permuted(Layout x, dims)
@cython.locals(items=tuple, taken=Py_ssize_t, ellipsis=Py_ssize_t, position=Py_ssize_t)
cpdef tuple basic_parts(key, Py_ssize_t ndim)
@cython.locals(has_plain_step=bint)
cdef bint _is_plain(slice item)
@cython.locals(dim=Py_ssize_t, rest=Py_ssize_t, shift=cython.longlong, size=cython.longlong, stride=cython.longlong, start=cython.longlong, stop=cython.longlong)
cpdef tuple indexed(Layout x, parts)
cdef long long _clamped(bound, long long default, long long size)
