"""Devices, which say where a tensor is from the program's point of view."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from refflow.core import state
from refflow.core.dispatch.function_modes import TorchFunctionMode

_TYPES = ("cpu", "cuda", "meta")
# These devices can be named, because programs compare against them, but they cannot hold tensors.
UNSUPPORTED = ("mps", "xpu", "hpu", "xla", "mtia")


class device:
    """A device such as `cpu`, `cuda` or `cuda:1`. Tensors on `meta` have shapes but no values."""

    __slots__ = ("index", "type")
    _instances: ClassVar[dict[tuple[str, int | None], device]] = {}
    _by_name: ClassVar[dict[str, device]] = {}  # Only names without an index are kept.
    type: str
    index: int | None

    def __new__(cls, type: str | int | device, index: int | None = None) -> device:
        if isinstance(type, device):
            return type
        if isinstance(type, int):
            return cls("cuda", type)
        if not isinstance(type, str):
            raise TypeError(f"a device is named by a string or an int, not by {type!r}")
        if index is None and type in cls._by_name:
            return cls._by_name[type]
        parts = re.fullmatch(r"([a-z]+)(?::(\d+))?", type)
        if not parts or parts[1] not in _TYPES + UNSUPPORTED:
            # array-api-compat reads the names from between "one of" and "device type".
            names = ", ".join(_TYPES)
            raise RuntimeError(f"unknown device {type!r}. Expected one of {names} device types")
        if index is not None and (parts[2] or index < 0):
            raise RuntimeError(f"index {index} is not valid for the device {type!r}")
        self = super().__new__(cls)
        self.type, self.index = parts[1], int(parts[2]) if parts[2] else index
        self = cls._instances.setdefault((self.type, self.index), self)
        return self if self.index is not None else cls._by_name.setdefault(type, self)

    def __enter__(self) -> device:
        """Makes this the thread's default device inside the block."""
        DeviceMode(self).__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        if mode := _innermost_mode():
            mode.__exit__()

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.type, self.index)


class DeviceMode(TorchFunctionMode):
    """Supplies the `device` argument of factory functions that were not given one."""

    priority = 1

    def __init__(self, device: device) -> None:
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_placed = any(kwargs.get(name) is not None for name in ("device", "out", "placement"))
        if not is_placed and func.op.is_factory(args):
            kwargs = kwargs | {"device": self.device}
        return func(*args, **kwargs)


def _innermost_mode() -> DeviceMode | None:
    stack = reversed(state.thread.function_modes)
    return next((mode for mode in stack if isinstance(mode, DeviceMode)), None)


CPU = device("cpu")
META = device("meta")

Device = device | str | int


def supported(requested: Device) -> device:
    """Returns the device, or raises if refflow does not support its type."""
    found = device(requested)
    if found.type in UNSUPPORTED:
        raise RuntimeError(f"refflow lacks the device {found.type!r}; it has {', '.join(_TYPES)}")
    return found


def placed(requested: Device) -> device:
    """Returns the device that a new tensor reports: a GPU gets an index, and others lose theirs."""
    if requested is CPU:
        return CPU
    found = supported(requested)
    if found.type != "cuda":
        return device(found.type)
    return device("cuda", current_gpu()) if found.index is None else found


def current_gpu() -> int:
    """Returns the index of the GPU that "cuda" refers to in this thread."""
    return state.process.gpu if state.thread.gpu is None else state.thread.gpu


def get_default_device() -> device:
    """Returns the device on which factory functions create tensors by default."""
    if state.current_thread().function_modes and (mode := _innermost_mode()):
        return placed(mode.device)
    return state.process.default_device or CPU


def set_default_device(device: Device | None) -> None:
    """Sets the default device for every thread."""
    state.process.default_device = None if device is None else placed(device)
