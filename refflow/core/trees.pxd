from refflow.core.tensor.base cimport TensorBase

cpdef list tensors_in(tree)
cdef _visit(tree, list found, others)
