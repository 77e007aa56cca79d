cimport cython

from refflow.core.tensor.base cimport TensorBase

@cython.locals(rank=cython.longlong)
cpdef wrap_dim(dim, TensorBase x, long long extra=*)
@cython.locals(wrapped=tuple)
cpdef tuple wrap_dims(dims, TensorBase x)
cpdef tuple reduced_dims(dims, TensorBase x)
@cython.locals(dim=Py_ssize_t)
cpdef tuple reduced_shape(shape, dims, bint keepdim)
cpdef at_least_1d(TensorBase x)
cpdef tuple as_tuple(values)
@cython.locals(sizes=tuple, is_valid=bint)
cpdef tuple parse_varargs(arguments)
@cython.locals(rank=Py_ssize_t, shape=tuple, result=list, own=Py_ssize_t, dim=Py_ssize_t)
cpdef tuple broadcast_all(list shapes)
@cython.locals(own=tuple, wanted=tuple, added=Py_ssize_t, dim=Py_ssize_t)
cpdef bint broadcasts_to(shape, target)
@cython.locals(other=Py_ssize_t)
cpdef bint same_except(tuple a, tuple b, Py_ssize_t dim)
