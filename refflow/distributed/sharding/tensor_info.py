"""A tensor's metadata in a form that can be sent to another rank."""

from __future__ import annotations

from typing import NamedTuple

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, strided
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
        meta = x._desc
        dtype, device = meta.dtype.name, meta.device.type
        return TensorInfo(meta.shape, meta.strides, dtype, device, x.requires_grad)

    @property
    def meta(self) -> TensorMeta:
        dtype, device = dtypes.BY_NAME[self.dtype], local_device(self.device)
        return strided(self.shape, self.strides, dtype, device, False, False)
