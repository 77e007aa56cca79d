cimport cython

from refflow.core.state cimport ThreadState, current_thread
from refflow.core.autograd.nodes cimport AccumulateGrad, Node
from refflow.core.tensor.base cimport TensorBase, alias_of, edge_of

cdef class Saved:
    cdef public object output
    cdef public TensorBase tensor
    cdef public long long version

    @cython.locals(tensor=TensorBase)
    cpdef unpack(self, Node node)

@cython.locals(saved=Saved, edge=tuple)
cpdef Saved save_unpacked(TensorBase tensor, output=*, bint as_it_is=*)
cpdef Saved save(TensorBase tensor, output=*, bint as_it_is=*)
