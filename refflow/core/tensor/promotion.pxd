cimport cython

from refflow.core.tensor.dtypes cimport dtype as DType
from refflow.core.tensor.base cimport TensorBase

cpdef promote_types(type1, type2)
@cython.locals(tensor=TensorBase, found=DType)
cpdef common_dtype(tuple operands)
cpdef dtype_of_number(number)
cdef _joined(so_far, other)
cdef _outranked(DType weak, DType strong)
