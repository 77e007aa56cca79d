"""Translates tensors, which share storages and are written in place, to ONNX's immutable values.

Each storage has one variable that holds its present content. A view is a function of its
parent's variable. A write through a view computes the parent's next variable, and so on up to the
storage.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import Storage, storage_of
from refflow.onnx.errors import InexpressibleError, Origin
from refflow.onnx.program import INT64, Program, Var, inverse_order


class Lens(NamedTuple):
    """How a view is read from its parent's variable, and how a new value of it is put back.

    Without `put`, the elements are scattered to the positions that `get` reads.
    """

    get: Callable[[Var], Var]
    put: Callable[[Var, Var], Var] | None = None
    is_dynamic: bool = False  # Whether the elements that it reads depend on a dynamic size.


@dataclass(eq=False)
class _Content:
    """What a storage holds."""

    meta: TensorMeta  # It is dense, and covers the storage.
    var: Var | None  # It is None for a constant that no traced op has written to.
    varies: bool = False  # Whether it depends on an input, a dynamic size or a random draw.
    has_dynamic_views: bool = False
    version: int = 0


@dataclass(eq=False)
class _Place:
    """Where a tensor lies in a storage."""

    content: _Content
    meta: TensorMeta
    parent: _Place | None = None
    lens: Lens | None = None
    constant: tuple[Storage, int] | None = None  # The storage and offset, for a constant.
    origin: Origin | None = None  # The call that made the view.
    cached: tuple[int, Var] | None = None  # The variable for one version of the content.


def is_dynamic(meta: TensorMeta) -> bool:
    return meta.concrete_shape is not meta.shape


class Functionalizer:
    """`names` gives the parameters' and buffers' names."""

    def __init__(self, program: Program, names: Mapping[str, Tensor]) -> None:
        self.program = program
        self._names = {_address(x): name for name, x in reversed(list(names.items()))}
        self._roots: dict[int, _Place] = {}  # The keys are the storages' serials.
        # Two views may coincide in the example and not at other sizes, so each is known by the
        # identity of its `TensorMeta`, which its aliases share.
        self._places: dict[tuple[int, int, int], _Place] = {}
        self._originals: dict[Storage, Storage] = {}  # Backups of overwritten constants.

    def define(self, tensor: Tensor, var: Var, varies: bool) -> None:
        """Sets the content of a new tensor, which fills its storage."""
        place = _Place(_Content(tensor._desc, var, varies), tensor._desc)
        self._roots[tensor._storage.serial] = self._places[_key(tensor)] = place

    def define_view(self, view: Tensor, base: Tensor, lens: Lens) -> None:
        parent = self._place_of(base)
        parent.content.has_dynamic_views |= lens.is_dynamic
        origin = self.program.origin
        self._places[_key(view)] = _Place(parent.content, view._desc, parent, lens, origin=origin)

    def varies(self, tensor: Tensor) -> bool:
        """Whether a tensor's values may differ between two runs of the file."""
        place: _Place | None = self._place_of(tensor)
        while place and not place.content.varies and not (place.lens and place.lens.is_dynamic):
            place = place.parent
        return place is not None

    def may_vary(self, storage: Storage) -> bool:
        """Whether some tensor on this storage `varies`."""
        root = self._roots.get(storage.serial)
        return root is not None and (root.content.varies or root.content.has_dynamic_views)

    def has_dynamic_layout(self, tensor: Tensor) -> bool:
        """Whether a tensor's strides or offset may depend on a dynamic size."""
        place: _Place | None = self._place_of(tensor)
        while place and not is_dynamic(place.meta) and not (place.lens and place.lens.is_dynamic):
            place = place.parent
        return place is not None

    def is_computed(self, storage: Storage) -> bool:
        return storage.serial in self._roots and self._roots[storage.serial].content.var is not None

    def read(self, tensor: Tensor) -> Var:
        return self._read(self._place_of(tensor))

    def prepare_write(self, tensor: Tensor) -> None:
        """Saves a constant's values. It must be called before a kernel writes to the tensor."""
        storage = tensor._storage
        content = self._place_of(tensor).content
        if content.var is None:
            content.var = self._read(self._roots[storage.serial])
            self._originals[storage] = storage_of(storage.host_bytes())

    def write(self, tensor: Tensor, var: Var, varies: bool) -> None:
        place, varies = self._place_of(tensor), varies or self.varies(tensor)
        content, target = place.content, place
        try:
            while target.parent and target.lens:
                parent = self._read(target.parent)
                var = _put(target.lens, parent, var.shaped(target.meta.shape))
                target = target.parent
        except InexpressibleError as reason:
            var = self.program.failure(str(reason), content.meta.dtype.numpy, [var])
        content.var, content.version = var.shaped(content.meta.shape), content.version + 1
        content.varies |= varies

    def restore(self) -> None:
        """Undoes the writes to tensors that existed before the trace, such as buffers."""
        for storage, original in self._originals.items():
            storage.host_bytes()[:] = original.host_bytes()
            storage.writes += 1

    def _place_of(self, tensor: Tensor) -> _Place:
        """Finds a tensor's place. One that no traced op has made is located by its strides."""
        if (known := self._places.get(_key(tensor))) is not None:
            return known
        storage, meta = tensor._storage, tensor._desc
        if storage.serial not in self._roots:
            is_whole = not tensor._offset and meta.is_dense and meta.nbytes == storage.nbytes
            whole = meta if is_whole else dense([storage.nbytes // meta.itemsize], meta.dtype)
            content = _Content(whole, None)
            self._roots[storage.serial] = _Place(content, whole, constant=(storage, 0))
        root = self._roots[storage.serial]
        if not tensor._offset and meta == root.meta:
            return root
        lens = self._strided_lens(tensor)
        place = _Place(root.content, meta, root, lens, (storage, tensor._offset))
        return self._places.setdefault(_key(tensor), place)

    def _strided_lens(self, tensor: Tensor) -> Lens:
        """Finds a tensor's elements in its storage's content by their addresses."""
        root, meta = self._roots[tensor._storage.serial], tensor._desc
        whole, start = root.meta, tensor._offset // meta.itemsize
        is_movable = is_dynamic(whole) or is_dynamic(meta) or root.content.has_dynamic_views

        def get(content: Var) -> Var:
            if is_movable:
                raise InexpressibleError("it uses the strides of a tensor whose size is dynamic")
            if (meta.dtype, meta.conj, meta.neg) != (whole.dtype, whole.conj, whole.neg):
                raise InexpressibleError(
                    f"it reads the bytes of {whole.dtype.name} as {meta.dtype.name}"
                )
            flat = content.transpose(whole.memory_order[::-1]).reshape([whole.numel])
            if meta.is_dense:
                order = meta.memory_order[::-1]
                span = flat.slice({0: slice(start, start + meta.numel)})
                return span.reshape(meta.shape[dim] for dim in order).transpose(
                    inverse_order(order)
                )
            positions = self.program.full((), start, INT64)
            for dim, (size, stride) in enumerate(zip(meta.shape, meta.strides, strict=True)):
                along = [size if each == dim else 1 for each in range(meta.ndim)]
                positions += self.program.arange(size).reshape(along) * stride
            return flat.apply("Gather", positions)

        return Lens(get)

    def define_strided_view(self, view: Tensor, base: Tensor) -> None:
        """Defines a result of `as_strided`, which can reach any part of its base's storage."""
        content, root = self._place_of(base).content, self._roots[base._storage.serial]
        lens, origin = self._strided_lens(view), self.program.origin
        self._places[_key(view)] = _Place(content, view._desc, root, lens, origin=origin)

    def _read(self, place: _Place) -> Var:
        content, meta = place.content, place.meta
        if place.cached and place.cached[0] == content.version and not self._is_volatile(place):
            return place.cached[1]
        if content.var is None and place.constant:
            storage, offset = place.constant
            values = arrays.apply_bits(arrays.laid_over(storage.host_bytes(), offset, meta), meta)
            name = self._names.get((storage.serial, offset, meta.concrete_shape, meta.strides), "")
            var = self.program.constant(np.array(values), name)
        elif place.parent and place.lens:
            parent = self._read(place.parent)
            try:
                var = place.lens.get(parent)
            except InexpressibleError as reason:
                var = self.program.failure(str(reason), meta.dtype.numpy, [parent])
                var.source.origin = place.origin or var.source.origin
        else:
            assert content.var is not None
            var = content.var
        place.cached = content.version, var
        return var.shaped(meta.shape)

    def _is_volatile(self, place: _Place) -> bool:
        """Whether it is a view of a constant that NumPy shares, and may change at any time."""
        if place.constant and place.constant[0].loans:
            return True
        return place.parent is not None and self._is_volatile(place.parent)


def _key(tensor: Tensor) -> tuple[int, int, int]:
    return tensor._storage.serial, tensor._offset, id(tensor._desc)


def _address(tensor: Tensor) -> tuple[object, ...]:
    return tensor._storage.serial, tensor._offset, tensor._desc.concrete_shape, tensor._desc.strides


def _put(lens: Lens, parent: Var, values: Var) -> Var:
    if lens.put:
        return lens.put(parent, values)
    count = math.prod(parent.shape)
    positions = lens.get(parent.program.arange(count).reshape(parent.shape)).shaped(values.shape)
    flat = [math.prod(values.shape)]
    scattered = parent.reshape([count]).apply(
        "ScatterElements", positions.reshape(flat), values.reshape(flat)
    )
    return scattered.shaped([count]).reshape(parent.shape)
