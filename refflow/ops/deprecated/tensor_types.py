"""PyTorch's older way to name a dtype and a device at once, as in `FloatTensor`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core import messages, state
from refflow.core.dispatch.op import op
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.metadata import Size
from refflow.ops.creation.factories import empty

_PREFIXES = (
    "Bool",
    "Byte",
    "Char",
    "Short",
    "Int",
    "Long",
    "Half",
    "BFloat16",
    "Float",
    "Double",
)
_NAMES = {dtypes.BY_METHOD[prefix.lower()]: prefix for prefix in _PREFIXES}
_NAMES |= {
    dtypes.complex32: "ComplexHalf",
    dtypes.complex64: "ComplexFloat",
    dtypes.complex128: "ComplexDouble",
}


class TensorType(type):
    """The class of `FloatTensor` and its like.

    Calling one makes a tensor, and `isinstance` tests a tensor's dtype and device.
    """

    dtype: dtypes.dtype
    is_cuda: bool

    def __call__(cls, *data: Any, **options: Any) -> Tensor:
        return empty(0, dtype=cls.dtype, device="cuda" if cls.is_cuda else "cpu").new(
            *data, **options
        )

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Tensor) and (x.dtype, x.is_cuda) == (
            cls.dtype,
            cls.is_cuda,
        )


@functools.cache
def tensor_type(dtype: dtypes.dtype, is_cuda: bool = False) -> TensorType:
    name = _NAMES.get(dtype, dtype.name.title().replace("Uint", "UInt"))
    module = "refflow.cuda" if is_cuda else "refflow"
    return TensorType(
        f"{name}Tensor", (), {"dtype": dtype, "is_cuda": is_cuda, "__module__": module}
    )


def _resolve_type(given: Any) -> TensorType:
    """Resolves a tensor type or its name, in which "torch" may stand for "refflow"."""
    if given is Tensor or given in ("torch.Tensor", "refflow.Tensor"):
        return tensor_type(get_default_dtype())
    if isinstance(given, TensorType):
        return given
    if not isinstance(given, str):
        raise TypeError(f"expected a tensor type or its name, not {given!r}")
    for kind in (tensor_type(dtype, is_cuda) for dtype in _NAMES for is_cuda in (False, True)):
        if given.replace("torch.", "refflow.", 1) == f"{kind.__module__}.{kind.__name__}":
            return kind
    raise ValueError(f"invalid type: {given!r}")


@op("Tensor.type")
def type_method(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Returns the name of this tensor's type, or casts to the given type, type name or dtype."""
    if dtype is None:
        own = tensor_type(self.dtype, self.is_cuda)
        return f"{own.__module__}.{own.__name__}".replace("refflow", messages.package)
    if isinstance(dtype, dtypes.dtype):
        return self.to(dtype)
    kind = _resolve_type(dtype)
    return self.to("cuda" if kind.is_cuda else "cpu", kind.dtype)


@op("Tensor.")
def new(
    self: Tensor,
    *args: Any,
    device: Device | None = None,
    size: Sequence[int] | None = None,
    data: Any = None,
    other: Tensor | None = None,
) -> Tensor:
    """Calls `Tensor(...)` on sizes or data, with this tensor's dtype and device."""
    if device is not None and devices.device(device).type != self.device.type:
        raise RuntimeError(f"device {device} is not of the type of {self.device}")
    named = [
        each for each in (None if size is None else Size(size), data, other) if each is not None
    ]
    if len(named) + bool(args) > 1:
        raise TypeError("takes only one of size, data and other")
    return _new(self, named or args)


def _new(self: Tensor, data: Sequence[Any]) -> Tensor:
    if len(data) == 1 and isinstance(data[0], Tensor):
        if (data[0].dtype, data[0].device) != (self.dtype, self.device):
            raise TypeError(f"expected a tensor of {self.dtype.name}, not {data[0].dtype.name}")
        return data[0].view(data[0].shape)
    if all(isinstance(each, int | np.integer | Size) for each in data):
        return self.new_empty(*data or [0])
    if len(data) > 1 or np.isscalar(data[0]):
        raise TypeError(f"data must be sizes or one sequence, not {data!r}")
    return self.new_tensor(data[0])


def set_default_tensor_type(t: Any) -> None:
    """Sets both the default dtype and the default device, from a tensor type or its name."""
    kind = _resolve_type(t)
    if not kind.dtype.is_floating_point:
        raise TypeError(
            f"set_default_tensor_type(): only floating-point types can be the default, not {t}"
        )
    state.set_default_dtype(kind.dtype)
    devices.set_default_device("cuda" if kind.is_cuda else None)
