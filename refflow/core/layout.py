"""How a tensor's elements lie in its storage."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import lru_cache
from math import prod
from typing import Any, SupportsIndex, overload

from refflow.core import naming
from refflow.core.devices import CPU, device
from refflow.core.dtypes import dtype

Shape = tuple[int, ...]

MAX_DIMS = 64  # NumPy's limit
_LARGEST_INDEX = 2**63 - 1


class Size(tuple[int, ...]):
    """A tensor's shape: a tuple that stays a `Size` when it is sliced or joined."""

    __slots__ = ()

    def __new__(cls, sizes: Iterable[SupportsIndex] = (), /) -> Size:
        return tuple.__new__(cls, map(operator.index, sizes))

    def numel(self) -> int:
        return prod(self)

    @overload
    def __getitem__(self, key: SupportsIndex, /) -> int: ...
    @overload
    def __getitem__(self, key: slice, /) -> Size: ...
    def __getitem__(self, key: Any, /) -> Any:
        item = tuple.__getitem__(self, key)
        return tuple.__new__(Size, item) if type(key) is slice else item

    def __add__(self, other: Any, /) -> Size:
        return Size(tuple.__add__(self, other))

    def __radd__(self, other: Shape, /) -> Size:
        return Size(tuple.__add__(other, self))

    def __mul__(self, times: SupportsIndex, /) -> Size:
        return Size(tuple.__mul__(self, times))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{naming.package}.Size({list(self)})"


class _Named(Enum):
    def __repr__(self) -> str:
        return f"{naming.package}.{self.name}"

    __str__ = __repr__


class layout(_Named):
    """PyTorch's word for dense or sparse. Not to be confused with `Layout`."""

    strided = 0
    sparse_coo = 1  # only of gradients: see `ops/sparse.py`


class memory_format(_Named):
    contiguous_format = 0
    preserve_format = 1
    channels_last = 2
    channels_last_3d = 3

    def order(self, ndim: int) -> Shape:
        """The dims, from the one whose neighbours lie closest in memory."""
        if self is memory_format.contiguous_format:
            return tuple(reversed(range(ndim)))
        if self is memory_format.preserve_format:
            raise RuntimeError(f"memory_format {self} needs a tensor to take the order from")
        needed = 4 if self is memory_format.channels_last else 5
        if ndim != needed:
            raise RuntimeError(f"memory_format {self} needs a tensor of rank {needed}, not {ndim}")
        return (1, *range(ndim - 1, 1, -1), 0)


class Layout:
    """Everything about a tensor but its values and their address. Never changed once made.

    Element `i` lies `sum(i[d] * strides[d])` elements after the first. `conj` and `neg` say that
    it is to be conjugated or negated when read. Make layouts with `strided` and `dense`, which
    return the same object for the same arguments: caches then compare them by identity.
    """

    __slots__ = (
        *("shape", "strides", "dtype", "device", "conj", "neg"),
        *("size", "ndim", "numel", "nbytes", "is_contiguous"),
    )  # fmt: skip

    def __init__(
        self, shape: Shape, strides: Shape, dtype: dtype, device: device, conj: bool, neg: bool
    ) -> None:
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.conj, self.neg = conj, neg
        self.size = Size(shape)
        self.ndim = len(shape)
        self.numel = prod(shape)
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self.nbytes = (last + 1) * dtype.itemsize if self.numel else 0  # first element to last
        self.is_contiguous = not self.numel or self.is_dense_in(reversed(range(self.ndim)))

    def is_dense_in(self, order: Iterable[int]) -> bool:
        """Whether walking the dims in `order`, innermost first, walks memory without a gap."""
        expected = 1
        for dim in order:
            if self.shape[dim] != 1 and self.strides[dim] != expected:
                return False
            expected *= self.shape[dim]
        return True

    @property
    def memory_order(self) -> list[int]:
        """The dims, from the smallest stride to the largest."""
        return sorted(range(self.ndim - 1, -1, -1), key=self.strides.__getitem__)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span, each in a place of its own."""
        return self.is_contiguous or self.is_dense_in(self.memory_order)

    @property
    def is_expanded(self) -> bool:
        """Whether a stride of 0 puts several elements in one place."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.numel > 0 and any(size > 1 and not stride for size, stride in pairs)

    @property
    def may_overlap(self) -> bool:
        """False only if every element surely has a place of its own."""
        reach = 0
        for dim in self.memory_order:
            if self.shape[dim] > 1 and self.strides[dim] <= reach:
                return True
            reach += (self.shape[dim] - 1) * self.strides[dim]
        return False

    @property
    def span(self) -> Layout:
        """A vector of all the places from the first element to the last, gaps included."""
        return self.restrided([self.nbytes // self.dtype.itemsize], [1])

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> Layout:
        return strided(tuple(shape), tuple(strides), self.dtype, self.device, self.conj, self.neg)

    def but(self, **changes: Any) -> Layout:
        """This layout with some of the arguments of `strided` changed."""
        return strided(*(changes.get(name, getattr(self, name)) for name in self.__slots__[:6]))

    def __repr__(self) -> str:
        return f"Layout({self.shape}, strides={self.strides}, {self.dtype.name}, {self.device})"


@lru_cache(maxsize=1 << 15)
def strided(
    shape: Shape, strides: Shape, dtype: dtype, device: device, conj: bool, neg: bool, /
) -> Layout:
    if len(shape) > MAX_DIMS:
        raise RuntimeError(f"a tensor has at most {MAX_DIMS} dims, not {len(shape)}")
    if min(shape, default=0) < 0:
        raise RuntimeError(f"shape {shape} has the negative dimension {min(shape)}")
    if len(strides) != len(shape) or min(strides, default=0) < 0:
        raise RuntimeError(f"shape {shape} needs one stride per dim, none negative; got {strides}")
    made = Layout(tuple(shape), strides, dtype, device, conj, neg)
    if max(made.nbytes, made.numel, *shape, *strides) > _LARGEST_INDEX:
        raise RuntimeError(f"the size of shape {shape} with strides {strides} overflows 64 bits")
    return made


def dense(
    shape: Sequence[int], dtype: dtype, device: device = CPU, order: Iterable[int] | None = None
) -> Layout:
    """A layout without gaps, whose dims nest in `order`, innermost first; by default row-major."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape))) if order is None else order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return strided(tuple(shape), tuple(strides), dtype, device, False, False)
