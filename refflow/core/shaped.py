"""The questions that a tensor answers from its layout alone."""

from __future__ import annotations

from typing import overload

from refflow.core import devices, dtypes, layout as layouts
from refflow.core.capturing import listener
from refflow.core.layout import Layout, Shape, Size


class Shaped:
    __slots__ = ()
    _layout: Layout
    _offset: int

    @property
    def shape(self) -> Size:
        return self._layout.size

    @property
    def dtype(self) -> dtypes.dtype:
        return self._layout.dtype

    @property
    def device(self) -> devices.device:
        return self._layout.device

    @property
    def layout(self) -> layouts.layout:
        return layouts.layout.strided

    @property
    def ndim(self) -> int:
        return self._layout.ndim

    @property
    def itemsize(self) -> int:
        return self._layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._layout.numel * self.itemsize

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        return self.device.type == "meta"

    is_sparse = False  # but for the gradient of an embedding that asks to be
    # Scripts ask for these, of which refflow has none.
    is_quantized = is_nested = is_mps = is_xla = is_xpu = False

    def get_device(self) -> int:
        """The index of its GPU, or -1."""
        return -1 if self.device.index is None else self.device.index

    def dim(self) -> int:
        return self._layout.ndim

    def numel(self) -> int:
        return self._layout.numel

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        return self.itemsize

    @overload
    def size(self) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        return self._layout.size if dim is None else self._along(self._layout.shape, dim, "size")

    @overload
    def stride(self) -> Shape: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Shape | int:
        strides = self._layout.strides
        return strides if dim is None else self._along(strides, dim, "stride")

    def _along(self, values: Shape, dim: int, caller: str) -> int:
        try:
            return values[dim]
        except IndexError:
            shape = self._layout.shape
            raise IndexError(f"{caller}(): dim {dim} is out of range for shape {shape}") from None

    def storage_offset(self) -> int:
        if capture := listener():
            capture.uses_offsets = True
        return self._offset // self.itemsize

    def is_contiguous(
        self, memory_format: layouts.memory_format = layouts.memory_format.contiguous_format
    ) -> bool:
        rank = {"channels_last": 4, "channels_last_3d": 5}.get(memory_format.name)
        if rank is None:
            return self._layout.is_contiguous
        return self.ndim == rank and self._layout.is_dense_in(memory_format.order(rank))

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def is_conj(self) -> bool:
        return self._layout.conj

    def is_neg(self) -> bool:
        return self._layout.neg

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self._layout.shape[0]
