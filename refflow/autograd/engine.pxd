cimport cython

from refflow.core.dispatch.function_modes cimport call_overridable
from refflow.core.autograd.nodes cimport AccumulateGrad, Node, unbroadcast

cdef list _as_list(str caller, str name, given)
cdef list _gradients_for(str caller, list outputs, gradients)
cpdef tuple check_seed(str caller, position, output, seed)
cdef list _seeds(str caller, list outputs, list gradients)

@cython.final
cdef class BackwardPass:
    cdef readonly set targets, useful
    cdef readonly bint create_graph, retains, accumulates
    cdef readonly dict waiting, priorities
    cdef readonly list queue, final_callbacks
    cdef readonly Node node
    cdef readonly BackwardPass outer
    cdef readonly long depth

    @cython.locals(node=Node, grads=list)
    cpdef _run_here(self, list seeds)
    @cython.locals(node=Node, buffer=list)
    cdef void send(self, tuple edge, grad)
    @cython.locals(edges=tuple, position=Py_ssize_t, is_end=bint)
    cdef void step(self, Node node, list grads)

cdef bint _are_undefined(list grads)

cdef void _accumulate(AccumulateGrad node, list grads)
cdef _first_gradient(list grads, leaf)
cdef _references(list box)
