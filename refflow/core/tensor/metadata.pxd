cimport cython

from refflow.core.tensor.dtypes cimport dtype as DType

cdef long long _LARGEST_INDEX
cdef object _new_tuple, _tuple_item

@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class TensorMeta:
    cdef readonly tuple shape, concrete_shape, strides
    cdef readonly DType dtype
    cdef readonly object device
    cdef readonly bint conj, neg, is_contiguous, is_row_major
    cdef readonly long long ndim, numel, nbytes, itemsize
    cdef object _size

    cpdef bint equals(self, TensorMeta other)
    cpdef bint is_dense_in(self, order)
    cpdef TensorMeta restrided(self, shape, strides)

@cython.locals(position=Py_ssize_t)
cpdef bint same_ints(tuple a, tuple b)

@cython.locals(given=tuple)
cpdef tuple int_tuple(values)
@cython.locals(given=tuple)
cpdef tuple concrete(values)

@cython.locals(made=TensorMeta)
cpdef TensorMeta strided(shape, strides, DType dtype, device, bint conj, bint neg)

@cython.locals(dim=Py_ssize_t, size=cython.longlong, stride=cython.longlong, numel=cython.longlong, last=cython.longlong, is_empty=bint, is_valid=bint)
cdef int _measure(TensorMeta made) except -1

cpdef TensorMeta dense(shape, dtype, device=*, order=*)

@cython.locals(position=Py_ssize_t, dim=Py_ssize_t, strides=list, dims=list, step=object)
cpdef tuple dense_strides(tuple shape, order=*)
