cimport cython

from refflow.core.dispatch.function_modes cimport overloaded_args
from refflow.core.tensor.base cimport TensorBase

cdef int _TENSOR, _INT, _FLOAT, _BOOL, _NONE, _STR, _DTYPE, _DEVICE, _FORMAT
cdef int _INTS, _TENSORS, _ANY, _DATA, _INT_AS_FLOAT
cdef object _NOT_PLAIN, _LOWEST_INT, _HIGHEST_INT
cdef dict _OTHER_KINDS
cdef set TENSOR_TYPES
cdef object Tensor, Size

@cython.locals(items=tuple, wanted=int, item_kinds=int, found=int)
cdef _plain(value, int kinds)

@cython.final
cdef class Parameters:
    cdef readonly object function, signature, rest
    cdef readonly list positional
    cdef readonly dict annotations
    cdef readonly bint is_read
    cdef list kinds_by_position
    cdef dict kinds_by_name
    cdef int kinds_of_rest

    @cython.locals(at=Py_ssize_t, count=Py_ssize_t, kinds=int, changed=list)
    cpdef tuple plain_args(self, tuple args)
    cpdef bint names_rest(self, tuple args, dict kwargs)
    @cython.locals(changed=dict)
    cpdef dict plain_kwargs(self, dict kwargs)
