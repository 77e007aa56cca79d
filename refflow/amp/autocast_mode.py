"""Turns autocast on and off, for one thread and one device type."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

from refflow.amp import policies  # noqa: F401 (it fills `POLICIES`)
from refflow.core.dispatch import backend
from refflow.core.state import inherited, thread
from refflow.core.tensor import dtypes
from refflow.core.tensor.devices import UNSUPPORTED
from refflow.core.trees import replace_tensors, tensors_in
from refflow.transforms import autocast as dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

# Libraries also ask about the devices that refflow lacks, for which autocast is always off.
_DEFAULTS = dict.fromkeys(("cuda", *UNSUPPORTED), dtypes.float16) | {"cpu": dtypes.bfloat16}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.dtypes = dict(_DEFAULTS)  # These are kept while autocast is off.
        # The previous settings of each open block.
        self.outer: list[tuple[bool, dtypes.dtype]] = []


_thread = _Thread()
inherited.append(_thread)


def is_autocast_available(device_type: str) -> bool:
    return device_type in dispatch.POLICIES


def _checked(device_type: str) -> str:
    if not isinstance(device_type, str):
        raise ValueError(f"device_type must be a string such as 'cuda', not {device_type!r}")
    if device_type not in _DEFAULTS:
        raise RuntimeError(f"autocast is for 'cpu' and 'cuda', not for {device_type!r}")
    return device_type


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return _checked(device_type) in dict(thread.autocast)


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    return _thread.dtypes[_checked(device_type)]


def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """Enables or disables autocast for a device type, which is "cuda" if only a bool is given."""
    name, wanted = ("cuda", device_type) if enabled is None else (device_type, enabled)
    regions = {each: dtype for each, dtype in thread.autocast if each != name}
    if wanted and name not in UNSUPPORTED:
        regions[str(name)] = get_autocast_dtype(str(name))
    dispatch.choose(tuple(sorted(regions.items())))


def set_autocast_dtype(device_type: str, dtype: dtypes.dtype) -> None:
    _thread.dtypes[_checked(device_type)] = dtype
    set_autocast_enabled(device_type, is_autocast_enabled(device_type))


def has_gpu() -> bool:
    try:
        backend.load("cuda")
    except backend.BackendUnavailableError:
        return False
    return True


class autocast:
    """Inside the block, matrix products and convolutions on `device_type` run in a 16-bit `dtype`.

    Losses and other numerically sensitive ops run in float32, and all other ops keep their
    operands' dtypes. Parameters and their gradients keep their dtype. Casts are not cached, so
    `cache_enabled` has no effect. It can also be used as a decorator.
    """

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self.device, self.fast_dtype = device_type, get_autocast_dtype(device_type)
        self.fast_dtype = dtype or self.fast_dtype
        if enabled and device_type == "cuda" and not has_gpu():
            warnings.warn("autocast('cuda') is off, because CUDA is not available", stacklevel=2)
            enabled = False
        if enabled and device_type == "cpu" and self.fast_dtype not in _DEFAULTS.values():
            warnings.warn(
                f"autocast('cpu') is off: it needs a 16-bit dtype, not {dtype}", stacklevel=2
            )
            enabled = False
        self._enabled = enabled

    def _set(self, enabled: bool, dtype: dtypes.dtype) -> None:
        set_autocast_dtype(self.device, dtype)
        set_autocast_enabled(self.device, bool(enabled))

    def __enter__(self) -> Self:
        _thread.outer.append((is_autocast_enabled(self.device), get_autocast_dtype(self.device)))
        self._set(self._enabled, self.fast_dtype)
        return self

    def __exit__(self, *error: object) -> None:
        self._set(*_thread.outer.pop())

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(Function, call)


def custom_fwd(
    fwd: Callable[..., Any] | None = None,
    *,
    device_type: str,
    cast_inputs: dtypes.dtype | None = None,
) -> Any:
    """Decorates a `Function.forward`. `cast_inputs` casts its inputs and disables autocast."""
    _checked(device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        enabled = is_autocast_enabled(device_type)
        if enabled and cast_inputs is not None:
            found = tensors_in([args, kwargs])
            given = (
                x.to(cast_inputs) if dispatch.is_eligible(x, device_type) else x for x in found
            )
            (args, kwargs), enabled = replace_tensors([args, kwargs], given), False
        ctx._autocast = autocast(device_type, enabled=enabled)
        with ctx._autocast:
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorates a `Function.backward`, so that it runs with the autocast state of `custom_fwd`."""
    _checked(device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        with ctx._autocast:
            return bwd(ctx, *grads)

    return backward
