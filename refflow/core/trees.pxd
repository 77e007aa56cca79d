from refflow.core.tensor_base cimport TensorBase

cpdef list tensors_in(tree)
cdef _visit(tree, list found, others)
