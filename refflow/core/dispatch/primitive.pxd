cimport cython

from refflow.core.state cimport ThreadState, current_thread
from refflow.core.dispatch.backend cimport Backend, backend_for
from refflow.core.dispatch.call cimport Call, describe, flatten
from refflow.core.autograd.vjp cimport CallNode, VJPRules, new_node, record
from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.dispatch.overlap cimport check_destination, check_writable
from refflow.core.tensor.base cimport TensorBase, wrap

cdef list open_queues
cdef object BYPASS, RUN_NOW, TAKEN

cdef class Primitive:
    cdef readonly object body, rounding, effect, name
    cdef readonly tuple operands, attribute_names, mutates, linear_in
    cdef readonly VJPRules rules
    cdef readonly bint writes_part, elementwise, piecewise_linear, is_decomposition, is_view
    cdef public bint crosses_devices, only_allocates

    @cython.locals(flat=list, modes=tuple, target=TensorBase, backend=Backend, outputs=list)
    cpdef list bind(self, tuple results, tuple operands, dict attributes)
    @cython.locals(mutated=list, tensor=TensorBase)
    cdef bint _launch(self, Backend backend, list outputs, tuple operands, dict attributes, bint has_modes)
    @cython.locals(state=ThreadState, read=list, written=list)
    cdef bint _offer_to_queues(self, Backend backend, list outputs, tuple operands, dict attributes, bint has_modes)
    @cython.locals(at=Py_ssize_t)
    cpdef bint run_kernel(self, Backend backend, list outputs, tuple operands, dict attributes, bint has_modes)
    cdef list _mutated(self, tuple operands)
    cdef list _decompose(self, tuple operands, dict attributes)
    @cython.locals(operand=TensorBase, is_recorded=bint)
    cdef _write(self, Backend backend, TensorBase target, tuple operands, list flat, dict attributes)
    @cython.locals(call=Call, node=CallNode)
    cdef _write_recorded(self, Backend backend, TensorBase target, tuple operands, list flat, dict attributes)

cdef class View(Primitive):
    @cython.locals(x=TensorBase, view=TensorBase, places=list, views=list, is_several=bint, is_recording=bint)
    cpdef list bind(self, tuple results, tuple operands, dict attributes)

cdef class Decomposition(Primitive):
    cdef readonly object describe_results

@cython.locals(tensor=TensorBase)
cdef bint any_needs_grad(list tensors)
@cython.locals(tensor=TensorBase)
cdef bint _are_empty(list tensors)
@cython.locals(meta=TensorMeta, shift=cython.longlong)
cdef _view_of(TensorBase x, place)
