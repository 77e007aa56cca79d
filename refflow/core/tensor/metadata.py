"""Tensor metadata: the shape, strides, dtype and device that describe a tensor's elements."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from enum import Enum
from math import prod
from typing import Any, SupportsIndex, overload

from refflow.core import messages
from refflow.core.tensor import devices, dtypes
from refflow.core.tensor.devices import CPU, device
from refflow.core.tensor.dtypes import dtype
from refflow.core.tensor.symbolic import SymbolicNumber, example_value

Shape = tuple[int, ...]

MAX_DIMS = 64  # This is NumPy's limit.
_LARGEST_INDEX = 2**63 - 1
_new_tuple: Any = tuple.__new__
_tuple_item: Any = tuple.__getitem__


class Size(tuple[int, ...]):
    """A tensor's shape: a tuple that stays a `Size` when it is sliced or joined."""

    __slots__ = ()

    def __new__(cls, sizes: Iterable[SupportsIndex] = (), /) -> Size:
        return _new_tuple(cls, int_tuple(sizes))  # type: ignore[no-any-return]

    def numel(self) -> int:
        return prod(self)

    @overload
    def __getitem__(self, key: SupportsIndex, /) -> int: ...
    @overload
    def __getitem__(self, key: slice, /) -> Size: ...
    def __getitem__(self, key: Any, /) -> Any:
        item = _tuple_item(self, key)
        return _new_tuple(Size, item) if type(key) is slice else item

    def __add__(self, other: Any, /) -> Size:
        return Size(tuple.__add__(self, other))

    def __radd__(self, other: Shape, /) -> Size:
        return Size(tuple.__add__(other, self))

    def __mul__(self, times: SupportsIndex, /) -> Size:
        return Size(tuple.__mul__(self, times))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{messages.package}.Size({list(self)})"


class _Named(Enum):
    def __repr__(self) -> str:
        return f"{messages.package}.{self.name}"

    __str__ = __repr__


class layout(_Named):
    """Says whether a tensor is dense (`strided`) or sparse."""

    strided = 0
    sparse_coo = 1
    sparse_csr = 2
    sparse_csc = 3
    # No tensor has a block layout, but scripts test for them.
    sparse_bsr = 4
    sparse_bsc = 5


class memory_format(_Named):
    contiguous_format = 0
    preserve_format = 1
    channels_last = 2
    channels_last_3d = 3

    def order(self, ndim: int) -> Shape:
        """Returns the dims in memory order, from the smallest stride to the largest."""
        if self is memory_format.contiguous_format:
            return tuple(reversed(range(ndim)))
        if self is memory_format.preserve_format:
            raise RuntimeError(f"memory_format {self} needs a tensor to take the order from")
        needed = 4 if self is memory_format.channels_last else 5
        if ndim != needed:
            raise RuntimeError(f"memory_format {self} needs a tensor of rank {needed}, not {ndim}")
        return (1, *range(ndim - 1, 1, -1), 0)


class TensorMeta:
    """Everything about a tensor except its values and their address. It is immutable.

    Element `i` lies `sum(i[d] * strides[d])` elements after the first. `conj` and `neg` say that
    values are conjugated or negated when they are read. Create instances with `strided` or `dense`.
    """

    __slots__ = (
        *("shape", "strides", "dtype", "device", "conj", "neg"),
        *("ndim", "numel", "nbytes", "itemsize", "is_contiguous", "is_row_major", "_size"),
        "concrete_shape",
    )  # fmt: skip
    shape: Shape
    concrete_shape: Shape  # It differs from `shape` only if that holds a `SymbolicNumber`.
    strides: Shape
    dtype: dtype
    device: device
    conj: bool
    neg: bool
    ndim: int
    numel: int
    nbytes: int  # The extent in memory, from the first element to the end of the last.
    itemsize: int
    is_contiguous: bool
    is_row_major: bool  # Whether the strides equal those of `dense`, even in dims of size 1.
    _size: Size | None

    @property
    def size(self) -> Size:
        """The shape as a `Size`, which is what users see."""
        if self._size is None:
            self._size = _new_tuple(Size, self.shape)
        return self._size

    def equals(self, other: TensorMeta) -> bool:
        return self is other or (
            self.dtype is other.dtype
            and self.device is other.device
            and self.conj == other.conj
            and self.neg == other.neg
            and same_ints(self.shape, other.shape)
            and same_ints(self.strides, other.strides)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorMeta) and self.equals(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.strides, self.dtype))

    def is_dense_in(self, order: Iterable[int]) -> bool:
        """Whether the dims in `order`, innermost first, cover the memory without gaps."""
        expected = 1
        for dim in order:
            size = self.concrete_shape[dim]
            if size != 1 and self.strides[dim] != expected:
                return False
            expected *= size
        return True

    @property
    def memory_order(self) -> list[int]:
        """The dims, from the smallest stride to the largest."""
        order: list[int] = []
        for dim in range(self.ndim - 1, -1, -1):  # This insertion sort is stable.
            place = len(order)
            while place and self.strides[order[place - 1]] > self.strides[dim]:
                place -= 1
            order.insert(place, dim)
        return order

    @property
    def is_dense(self) -> bool:
        """Whether the elements cover their memory without gaps and without overlap."""
        if self.is_contiguous:
            return True
        return self.nbytes == self.numel * self.itemsize and self.is_dense_in(self.memory_order)

    @property
    def is_expanded(self) -> bool:
        """Whether a stride of 0 makes several elements share one memory location."""
        if not self.is_contiguous:
            for dim in range(self.ndim):
                if self.concrete_shape[dim] > 1 and not self.strides[dim]:
                    return True
        return False

    @property
    def may_overlap(self) -> bool:
        """Whether two elements might share a memory location. It may be True when none do."""
        reach = 0
        for dim in self.memory_order:
            if self.concrete_shape[dim] > 1 and self.strides[dim] <= reach:
                return True
            reach += (self.concrete_shape[dim] - 1) * self.strides[dim]
        return False

    @property
    def span(self) -> TensorMeta:
        """A vector over all memory locations from the first element to the last, including gaps."""
        return self.restrided((self.nbytes // self.itemsize,), (1,))

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> TensorMeta:
        return strided(shape, strides, self.dtype, self.device, self.conj, self.neg)

    def replace(
        self,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dtype: dtypes.dtype | None = None,
        device: devices.device | None = None,
        conj: bool | None = None,
        neg: bool | None = None,
    ) -> TensorMeta:
        """Returns a copy in which the given fields are replaced."""
        return strided(
            self.shape if shape is None else shape,
            self.strides if strides is None else strides,
            self.dtype if dtype is None else dtype,
            self.device if device is None else device,
            self.conj if conj is None else conj,
            self.neg if neg is None else neg,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return strided, (self.shape, self.strides, self.dtype, self.device, self.conj, self.neg)

    def __repr__(self) -> str:
        return f"TensorMeta({self.shape}, strides={self.strides}, {self.dtype.name}, {self.device})"


def same_ints(a: Shape, b: Shape) -> bool:
    """Returns `a == b`. When this file is compiled, this is several times faster than `==`."""
    if a is b:
        return True
    if len(a) != len(b):
        return False
    for position in range(len(a)):
        x, y = a[position], b[position]
        if x is not y and (type(x) is not int or type(y) is not int or x != y):
            return False
    return True


def int_tuple(values: Iterable[SupportsIndex]) -> Shape:
    """Converts the values to a plain tuple of Python ints."""
    given: Any = values if type(values) is tuple else tuple(values)
    for value in given:
        if type(value) is not int:
            return tuple([_as_size(each) for each in given])
    return given  # type: ignore[no-any-return]


def _as_size(value: Any) -> Any:
    return value if isinstance(value, SymbolicNumber) else operator.index(value)


def concrete(values: Iterable[SupportsIndex]) -> Shape:
    """Like `int_tuple`, but replaces each symbolic size by its value for the example input."""
    given: Any = values if type(values) is tuple else tuple(values)
    for value in given:
        if type(value) is not int:
            return tuple([operator.index(example_value(each)) for each in given])
    return given  # type: ignore[no-any-return]


def strided(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: dtype,
    device: device,
    conj: bool,
    neg: bool,
) -> TensorMeta:
    """Creates metadata with arbitrary strides. Every `TensorMeta` is built and validated here."""
    made = TensorMeta.__new__(TensorMeta)
    made.shape, made.strides = int_tuple(shape), concrete(strides)
    made.concrete_shape = concrete(made.shape)
    made.dtype, made.device, made.conj, made.neg = dtype, device, conj, neg
    made.ndim, made.itemsize, made._size = len(made.shape), dtype.itemsize, None
    if made.ndim > MAX_DIMS:
        raise RuntimeError(f"a tensor has at most {MAX_DIMS} dims, not {made.ndim}")
    try:
        _measure(made)
    except OverflowError:
        raise RuntimeError(
            f"the size of shape {made.shape} with strides {made.strides} overflows 64 bits"
        ) from None
    return made


def _measure(made: TensorMeta) -> None:
    """Checks the shape and the strides, and derives the other fields from them."""
    is_empty, is_valid = False, len(made.strides) == made.ndim
    for dim in range(made.ndim):
        size = made.concrete_shape[dim]
        if size < 0:
            raise RuntimeError(f"shape {made.shape} has the negative dimension {min(made.shape)}")
        stride = made.strides[dim] if is_valid else -1
        if size > _LARGEST_INDEX or stride > _LARGEST_INDEX:
            raise OverflowError
        is_empty, is_valid = is_empty or size == 0, stride >= 0
    if not is_valid:
        raise RuntimeError(
            f"shape {made.shape} needs one stride per dim, none negative; got {made.strides}"
        )
    made.numel, made.nbytes, made.is_contiguous = 0, 0, True
    made.is_row_major = not (is_empty or made.conj or made.neg)
    if not is_empty:
        numel, last = 1, 0
        for dim in range(made.ndim - 1, -1, -1):
            size, stride = made.concrete_shape[dim], made.strides[dim]
            if stride != numel:
                made.is_row_major = False
                made.is_contiguous = made.is_contiguous and size == 1
            numel, last = numel * size, last + (size - 1) * stride
        made.numel, made.nbytes = numel, (last + 1) * made.itemsize
        if made.numel > _LARGEST_INDEX or made.nbytes > _LARGEST_INDEX:
            raise OverflowError


def dense(
    shape: Sequence[int], dtype: dtype, device: device = CPU, order: Iterable[int] | None = None
) -> TensorMeta:
    """Creates metadata for elements that have no gaps between them.

    `order` lists the dims, innermost first. The default order is row-major.
    """
    sizes = int_tuple(shape)
    return strided(sizes, dense_strides(sizes, order), dtype, device, False, False)


def dense_strides(shape: Shape, order: Iterable[int] | None = None) -> Shape:
    shape, strides, step = concrete(shape), [1] * len(shape), 1
    dims = None if order is None else list(order)
    for position in range(len(shape)):
        dim = len(shape) - 1 - position if dims is None else dims[position]
        strides[dim] = step
        if shape[dim] > 1:
            step = step * shape[dim]
    return tuple(strides)
