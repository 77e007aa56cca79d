cimport cython

from refflow.core.tensor.metadata cimport TensorMeta, concrete, dense_strides, same_ints

@cython.locals(dim=Py_ssize_t, unknown=Py_ssize_t, is_valid=bint, known=object, numel=object)
cpdef tuple resolve_shape(tuple shape, TensorMeta x)
@cython.locals(dim=Py_ssize_t)
cpdef tuple strides_for(TensorMeta x, tuple shape)
cpdef TensorMeta permuted(TensorMeta x, dims)
@cython.locals(items=tuple, taken=Py_ssize_t, ellipsis=Py_ssize_t, position=Py_ssize_t)
cpdef tuple basic_parts(key, Py_ssize_t ndim)
@cython.locals(has_plain_step=bint)
cdef bint _is_plain(slice item)
@cython.locals(dim=Py_ssize_t, rest=Py_ssize_t, shift=cython.longlong, size=cython.longlong, stride=cython.longlong, start=cython.longlong, stop=cython.longlong)
cpdef tuple indexed(TensorMeta x, parts)
cdef long long _clamped(bound, long long default, long long size)
