cimport cython

from refflow.core.state cimport ThreadState, current_thread
from refflow.core.dispatch.call cimport Call, flatten
from refflow.core.autograd.nodes cimport Node, unbroadcast
from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.autograd.saved cimport Saved, save
from refflow.core.tensor.base cimport TensorBase, edge_of

cdef int _GRAD, _GRADS, _OPERAND, _META, _RESULT, _RESULTS, _OTHER_RESULTS, _NEEDS, _ATTRIBUTE
cdef long long _FIRST_RESULT, _LATER_RESULTS, _FIRST_OPERAND
cdef list _NOTHING

@cython.final
cdef class VJPRule:
    cdef readonly object function
    cdef readonly list sources
    cdef readonly long long saves

    @cython.locals(kind=int, source=tuple)
    cdef apply(self, Call call, list grads, list operands, list results, needed)

@cython.final
cdef class VJPRules:
    cdef readonly object functions
    cdef readonly VJPRule for_all
    cdef readonly list by_position

    @cython.locals(for_all=VJPRule, rule=VJPRule, position=Py_ssize_t, first=Py_ssize_t, count=Py_ssize_t)
    cpdef list apply(self, Call call, list grads, list operands, list results, needed)

@cython.final
cdef class CallNode(Node):
    cdef readonly Call call
    cdef VJPRules rules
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

@cython.locals(outputs=Py_ssize_t, at=Py_ssize_t, saves=cython.longlong, is_connected=bint, rule=VJPRule, operand=TensorBase, node=CallNode)
cpdef CallNode new_node(Call call, VJPRules rules, list operands)

@cython.locals(node=CallNode, at=Py_ssize_t, result=TensorBase)
cpdef int record(Call call, VJPRules rules, list operands, list results) except -1
