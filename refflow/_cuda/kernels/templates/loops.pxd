cimport cython

from refflow._cuda.kernels.templates.loop_nests cimport Loop, coalesce_dims, loops_of
from refflow.core.tensor.metadata cimport TensorMeta

@cython.locals(loop=Loop)
cpdef count(loops)
cpdef Py_ssize_t capacity(walk, other=*)
@cython.locals(meta=TensorMeta)
cpdef str offset_type(metas)
@cython.locals(fields=list, loop=Loop)
cpdef bytes pack(loops, Py_ssize_t capacity)
cpdef tuple divisor(size)
@cython.locals(names=list)
cpdef tuple named_numbers(numbers)
