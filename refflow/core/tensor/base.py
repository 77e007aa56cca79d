"""The fields of a tensor, and the properties that follow directly from them.

`wrap` is the only place where a tensor is constructed. `Tensor`, in `tensor.py`, adds the rest of
the public interface to the class defined here.
"""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any, TypeVar, overload

from refflow._compiled.system import new_instance
from refflow.core.tensor import devices, dtypes, metadata
from refflow.core.tensor.metadata import Shape, Size, TensorMeta
from refflow.core.tensor.storage import Counter, Storage, new_counter

if TYPE_CHECKING:
    from refflow.core.autograd.nodes import AccumulateGrad, Edge
    from refflow.core.tensor.tensor import Tensor

Class = TypeVar("Class", bound=type)

_RANKS = {"channels_last": 4, "channels_last_3d": 5}


class TensorBase:
    """A storage, an offset into it and metadata, together with an edge into the autograd graph."""

    __slots__ = (
        "_accumulator",  # For a leaf, the node that adds to `_grad`, or None.
        "_base",  # For a view, the tensor that owns the autograd history. Otherwise None.
        "_counter",  # The version counter, which views share.
        "_desc",
        "_edge",  # Where the gradient goes, or None. For a view, use `_current_edge`.
        "_edge_version",  # For a view, the version at which `_edge` was last up to date.
        "_grad",
        "_offset",  # The offset into the storage, in bytes.
        "_restriction",  # For a view, why autograd cannot follow writes to it, or None.
        "_storage",
        "_was_detached",  # Whether `detach_` has cut the tensor from a graph.
    )
    _storage: Storage
    _offset: int
    # This is not named `_meta`, because other libraries' subclasses use that name.
    _desc: TensorMeta
    _counter: Counter
    _edge: Edge | None
    _base: Tensor | None
    _edge_version: int
    _restriction: str | None
    _grad: Tensor | None
    _accumulator: AccumulateGrad | None
    _was_detached: bool

    def _set_memory(
        self, storage: Storage, offset: int, meta: TensorMeta, counter: Counter
    ) -> None:
        _initialize(self, storage, offset, meta, counter)

    def _alias(self) -> Tensor:
        return alias_of(self)

    def _current_edge(self) -> Edge | None:
        return edge_of(self)

    def _refresh_edge(self) -> Edge | None:
        raise NotImplementedError  # `Tensor` implements this, because it needs the graph's nodes.

    def _set_requires_grad(self, wanted: bool) -> None:
        raise NotImplementedError  # `Tensor` implements this too.

    def _needs_grad(self) -> bool:
        return self._edge is not None or (self._base is not None and self._base._edge is not None)

    @property
    def requires_grad(self) -> bool:
        return self._needs_grad()

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self._set_requires_grad(wanted)

    @property
    def _version(self) -> int:
        return self._counter.version

    @property
    def shape(self) -> Size:
        return self._desc.size

    @property
    def dtype(self) -> dtypes.dtype:
        return self._desc.dtype

    @property
    def device(self) -> devices.device:
        return self._desc.device

    @property
    def layout(self) -> metadata.layout:
        return metadata.layout.strided

    @property
    def ndim(self) -> int:
        return self._desc.ndim

    @property
    def itemsize(self) -> int:
        return self._desc.itemsize

    @property
    def nbytes(self) -> int:
        return self.numel() * self.itemsize

    @property
    def is_cpu(self) -> bool:
        return self._desc.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self._desc.device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        return self._desc.device.type == "meta"

    is_sparse = is_sparse_csr = _is_sparse_layout = False  # `SparseTensor` overrides these.
    # refflow has none of these kinds of tensor, but scripts test for them.
    is_quantized = is_nested = is_mps = is_xla = is_xpu = False

    def get_device(self) -> int:
        """Returns the index of the tensor's GPU, or -1 if it is not on one."""
        return -1 if self.device.index is None else self.device.index

    def dim(self) -> int:
        return self._desc.ndim

    def numel(self) -> int:
        meta = self._desc
        return meta.numel if meta.concrete_shape is meta.shape else prod(meta.shape)

    def ndimension(self) -> int:
        return self.dim()

    def nelement(self) -> int:
        return self.numel()

    def element_size(self) -> int:
        return self.itemsize

    @overload
    def size(self) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        return self._desc.size if dim is None else self._along(self._desc.shape, dim, "size")

    @overload
    def stride(self) -> Shape: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Shape | int:
        strides = self._desc.strides
        return strides if dim is None else self._along(strides, dim, "stride")

    def _along(self, values: Shape, dim: int, caller: str) -> int:
        try:
            return values[dim]
        except IndexError:
            shape = self._desc.shape
            raise IndexError(f"{caller}(): dim {dim} is out of range for shape {shape}") from None

    def storage_offset(self) -> int:
        return self._offset // self.itemsize

    def is_contiguous(self, memory_format: metadata.memory_format | None = None) -> bool:
        rank = None if memory_format is None else _RANKS.get(memory_format.name)
        if memory_format is None or rank is None:
            return self._desc.is_contiguous
        return self._desc.ndim == rank and self._desc.is_dense_in(memory_format.order(rank))

    def is_floating_point(self) -> bool:
        return self._desc.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self._desc.dtype.is_complex

    def is_conj(self) -> bool:
        return self._desc.conj

    def is_neg(self) -> bool:
        return self._desc.neg

    def __len__(self) -> int:
        if not self._desc.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self._desc.shape[0]


_tensor_class: Any = TensorBase


def constructed_by_ops(cls: Class) -> Class:
    """Registers the subclass whose instances `wrap` creates."""
    global _tensor_class
    _tensor_class = cls
    return cls


def wrap(storage: Storage, offset: int, meta: TensorMeta, counter: Counter | None = None) -> Tensor:
    """Creates a tensor over a storage. The caller must know that the storage is large enough."""
    tensor: Tensor = _allocate(_tensor_class)
    _initialize(tensor, storage, offset, meta, new_counter() if counter is None else counter)
    return tensor


def _allocate(cls: Any) -> Any:
    """Creates an instance, and sets the fields that `_initialize` does not reset."""
    x = new_instance(TensorBase, cls)
    x._grad = x._accumulator = None
    x._was_detached = False
    return x


def _initialize(
    x: TensorBase, storage: Storage, offset: int, meta: TensorMeta, counter: Counter
) -> None:
    """Gives a tensor its memory, and clears its autograd history."""
    x._storage, x._offset, x._desc, x._counter = storage, offset, meta, counter
    x._edge = x._base = x._restriction = None
    x._edge_version = 0


def alias_of(x: TensorBase) -> Tensor:
    """Returns a plain tensor with the same memory and version counter, but no autograd history."""
    return wrap(x._storage, x._offset, x._desc, x._counter)


def edge_of(x: TensorBase) -> Edge | None:
    """Returns where a tensor's gradient goes. A view first accounts for writes to its base."""
    base = x._base
    if base is None or (x._edge is None and base._edge is None):
        return x._edge
    if x._edge is not None and x._edge_version == x._counter.version:
        return x._edge
    return x._refresh_edge()


Subclass = TypeVar("Subclass", bound=TensorBase)


def new_uninitialised(cls: type[Subclass]) -> Subclass:
    """Creates an empty instance of a subclass. The caller must call `_become` on it next."""
    made: Subclass = _allocate(cls)
    return made
