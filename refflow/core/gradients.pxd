cimport cython

from refflow.core.modes cimport ThreadState, current_thread
from refflow.core.call cimport Call, flatten
from refflow.core.graph cimport Node, fit
from refflow.core.layout cimport Layout
from refflow.core.saved cimport Saved, save
from refflow.core.tensor_base cimport TensorBase, edge_of

cdef int _GRAD, _GRADS, _OPERAND, _LAYOUT, _RESULT, _RESULTS, _OTHER_RESULTS, _NEEDS, _ATTRIBUTE
cdef long long _FIRST_RESULT, _LATER_RESULTS, _FIRST_OPERAND
cdef list _NOTHING

@cython.final
cdef class Rule:
    cdef readonly object function
    cdef readonly list sources
    cdef readonly long long saves

    @cython.locals(kind=int, source=tuple)
    cdef apply(self, Call call, list grads, list operands, list results, needed)

@cython.final
cdef class Rules:
    cdef readonly object functions
    cdef readonly Rule for_all
    cdef readonly list by_position

@cython.final
cdef class CallNode(Node):
    cdef readonly Call call
    cdef Rules rules
    cdef readonly Py_ssize_t outputs
    cdef long long saves
    cdef readonly list saved

    cpdef bint saves_operand(self, Py_ssize_t position)
    @cython.locals(at=Py_ssize_t)
    cpdef int save_operands(self, list operands) except -1
    @cython.locals(at=Py_ssize_t)
    cpdef int save_results(self, list results) except -1
    @cython.locals(call=Call, at=Py_ssize_t, saved=Saved, found=list, is_piecewise=bint)
    cpdef list backward(self, list grads, needed)
    @cython.locals(call=Call, for_all=Rule, rule=Rule, position=Py_ssize_t, first=Py_ssize_t, count=Py_ssize_t)
    cdef list _apply_rules(self, list grads, list operands, list results, needed)

@cython.locals(outputs=Py_ssize_t, at=Py_ssize_t, saves=cython.longlong, is_connected=bint, rule=Rule, operand=TensorBase, node=CallNode)
cpdef CallNode new_node(Call call, Rules rules, list operands)

@cython.locals(node=CallNode, at=Py_ssize_t, result=TensorBase)
cpdef int record(Call call, Rules rules, list operands, list results) except -1
