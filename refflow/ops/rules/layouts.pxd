cimport cython

from refflow.core.layout cimport Layout, dense, int_tuple, same_ints, strided
from refflow.core.tensor_base cimport TensorBase
from refflow.ops.rules.dims cimport broadcast_all, broadcasts_to

@cython.locals(source=Layout, sizes=tuple)
cpdef Layout fresh(TensorBase x, shape, dtype=*, format=*)
@cython.locals(source=Layout)
cpdef Layout like(TensorBase x, dtype=*, format=*)
@cython.locals(given=Layout, is_alike=bint)
cpdef destination(Layout layout, TensorBase out, bint any_strides=*)
@cython.locals(operand=TensorBase, first=Layout, layout=Layout, is_here=bint, shape=tuple)
cdef Layout _elementwise_layout(TensorBase x, tuple others, dtype)
cdef bint _follows(Layout layout, Layout first)
cdef bint _is_number(Layout layout)
@cython.locals(operand=TensorBase)
cpdef common_device(operands)
@cython.locals(added=Py_ssize_t, dim=Py_ssize_t, strides=list)
cpdef tuple broadcast_strides(Layout layout, shape)
@cython.locals(order=list, start=Py_ssize_t, moving=Py_ssize_t, place=Py_ssize_t, verdict=int)
cpdef list nesting(shape, layouts)
@cython.locals(strides=tuple, own=cython.longlong, others=cython.longlong)
cdef int _compare_dims(Py_ssize_t dim, Py_ssize_t other, shape, list all_strides)
@cython.locals(layout=Layout)
cpdef apparent_format(TensorBase x)
