"""A tensor's metadata in a form that can be sent to another rank."""

from __future__ import annotations

from typing import NamedTuple

from refflow.core import dtypes
from refflow.core.layout import Layout, strided
from refflow.core.tensor import Tensor
from refflow.distributed.sharding.placements import local_device


class TensorInfo(NamedTuple):
    """Has the type of the device but not its index, which differs between ranks."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    requires_grad: bool

    @staticmethod
    def of(x: Tensor) -> TensorInfo:
        layout = x._layout
        dtype, device = layout.dtype.name, layout.device.type
        return TensorInfo(layout.shape, layout.strides, dtype, device, x.requires_grad)

    @property
    def layout(self) -> Layout:
        dtype, device = dtypes.BY_NAME[self.dtype], local_device(self.device)
        return strided(self.shape, self.strides, dtype, device, False, False)
