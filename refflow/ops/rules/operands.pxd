cimport cython

from refflow.core.backend cimport current_backend
from refflow.core.promotion cimport common_dtype
from refflow.core.tensor_base cimport TensorBase

cdef dict _SCALAR_LAYOUTS

cpdef require(dtype, categories, name=*)
@cython.locals(made=TensorBase, is_exact=bint)
cpdef constant(number, dtype)
cpdef bint overflows(number, dtype)
@cython.locals(tensor=TensorBase)
cpdef to_dtype(operand, dtype)
