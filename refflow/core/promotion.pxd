cimport cython

from refflow.core.tensor_base cimport TensorBase

cpdef promote_types(type1, type2)
@cython.locals(tensor=TensorBase)
cpdef common_dtype(tuple operands)
