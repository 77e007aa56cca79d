cimport cython

from refflow._compiled.system cimport store_float
from refflow.core.dispatch.backend cimport current_backend
from refflow.core.tensor.promotion cimport common_dtype
from refflow.core.tensor.base cimport TensorBase

cdef dict _SCALAR_LAYOUTS
cdef object _EXACT

cpdef require(dtype, categories, name=*)
@cython.locals(made=TensorBase, is_exact=bint)
cpdef constant(number, dtype)
cpdef bint overflows(number, dtype)
@cython.locals(tensor=TensorBase)
cpdef to_dtype(operand, dtype)
cdef _dtype_of(TensorBase x)
cdef _as_dtype(tuple operands, dtype)
cpdef as_floating(TensorBase x, accept=*)
cpdef list scaling_operands(input, other, dtype)
cpdef checked_constant(number, dtype, name=*)
