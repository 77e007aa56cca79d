cimport cython

from refflow.core.tensor.metadata cimport TensorMeta, concrete, dense, int_tuple, same_ints, strided
from refflow.core.tensor.base cimport TensorBase
from refflow.ops.rules.dims cimport broadcast_all, broadcasts_to

@cython.locals(source=TensorMeta, sizes=tuple)
cpdef TensorMeta contiguous_like(TensorBase x, shape, dtype=*, format=*)
@cython.locals(source=TensorMeta)
cpdef TensorMeta dense_like(TensorBase x, dtype=*, format=*)
@cython.locals(given=TensorMeta, is_alike=bint)
cpdef destination(TensorMeta meta, TensorBase out, bint any_strides=*)
@cython.locals(operand=TensorBase, first=TensorMeta, meta=TensorMeta, is_here=bint, shape=tuple)
cdef TensorMeta _elementwise_meta(TensorBase x, tuple others, dtype)
cdef bint _follows(TensorMeta meta, TensorMeta first)
cdef bint _is_number(TensorMeta meta)
@cython.locals(operand=TensorBase)
cpdef common_device(operands)
@cython.locals(added=Py_ssize_t, dim=Py_ssize_t, strides=list)
cpdef tuple broadcast_strides(TensorMeta meta, shape)
@cython.locals(order=list, start=Py_ssize_t, moving=Py_ssize_t, place=Py_ssize_t, verdict=int)
cpdef list stride_order(shape, metas)
@cython.locals(strides=tuple, own=cython.longlong, others=cython.longlong)
cdef int _compare_dims(Py_ssize_t dim, Py_ssize_t other, shape, list all_strides)
@cython.locals(meta=TensorMeta)
cpdef suggest_memory_format(TensorBase x)
