cimport cython

from refflow.core.state cimport ThreadState, current_thread
from refflow.core.dispatch.arguments cimport Parameters
from refflow.core.dispatch.function_modes cimport call_mode, overloaded_args
from refflow.core.tensor.base cimport TensorBase
from refflow.core.trees cimport tensors_in

cdef dict _NO_KEYWORDS

@cython.final
cdef class Op:
    cdef readonly object name, body, out
    cdef readonly Parameters parameters
    cdef readonly bint takes_destination
    cdef public bint is_attribute, is_comparison, in_float32, one_node, has_rows
    cdef public int rows
    cdef public dict forms

    cpdef call(self, form, int action, tuple args, dict kwargs)
    @cython.locals(plain=tuple, keywords=dict, is_usual=bint)
    cpdef call_past_modes(self, form, int action, tuple args, dict kwargs)
    cdef _convert_and_run(self, int action, tuple args, dict kwargs)
    @cython.locals(tensor=TensorBase)
    cdef _run(self, int action, tuple args, dict kwargs)
    @cython.locals(first=TensorBase)
    cdef _compute(self, tuple args, dict kwargs)
    cdef _write(self, tuple args, dict kwargs)

@cython.locals(first=TensorBase, result=TensorBase, other=TensorBase, sharers=int)
cdef int _forget_private_bases(list results, tuple args, kwargs) except -1
cdef _form(Op entry, int action, name)
cdef _operator(Op entry, form, int action, bint is_reflected)
