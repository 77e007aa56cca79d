cimport cython

from refflow._compiled.system cimport new_instance
from refflow.core.tensor.metadata cimport TensorMeta
from refflow.core.tensor.storage cimport Counter, Storage, new_counter

cdef type _tensor_class

cdef class TensorBase:
    cdef public Storage _storage
    cdef public long long _offset, _edge_version
    cdef public TensorMeta _desc
    cdef public Counter _counter
    cdef public tuple _edge
    cdef public TensorBase _base
    cdef public str _restriction
    cdef public object _grad, _accumulator
    cdef public bint _was_detached

    @cython.final
    cdef bint _needs_grad(self)

@cython.locals(tensor=TensorBase)
cpdef TensorBase wrap(Storage storage, long long offset, TensorMeta meta, Counter counter=*)
@cython.locals(x=TensorBase)
cdef TensorBase _allocate(cls)
cdef int _initialize(TensorBase x, Storage storage, long long offset, TensorMeta meta, Counter counter) except -1
cpdef TensorBase alias_of(TensorBase x)
@cython.locals(base=TensorBase)
cpdef tuple edge_of(TensorBase x)
