"""`__torch_function__` modes, and helpers that make your own functions overridable."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from refflow.core.dispatch.function_modes import (
    USER_PRIORITY,
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    TorchFunctionMode,
    call_mode,
    call_overloads,
    overloaded_args,
)
from refflow.core.state import thread

__all__ = [
    "BaseTorchFunctionMode",
    "DisableTorchFunction",
    "DisableTorchFunctionSubclass",
    "TorchFunctionMode",
    "handle_torch_function",
    "has_torch_function",
    "has_torch_function_unary",
    "has_torch_function_variadic",
    "is_tensor_like",
]


class BaseTorchFunctionMode(TorchFunctionMode):
    """A mode that passes every call on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _has_user_mode() -> bool:
    """Autocast and the default device apply only to ops, so they do not count here."""
    return bool(thread.function_modes) and thread.function_modes[-1].priority >= USER_PRIORITY


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether a mode or one of the arguments overrides ops. Tensors and parameters do not."""
    return _has_user_mode() or bool(overloaded_args(relevant_args))


def has_torch_function_variadic(*relevant_args: Any) -> bool:
    return has_torch_function(relevant_args)


has_torch_function_unary = has_torch_function_variadic


def handle_torch_function(
    public_api: Callable[..., Any], relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """Offers `public_api(*args, **kwargs)` to the innermost mode, or else to `relevant_args`."""
    handle = call_mode if _has_user_mode() else call_overloads
    return handle(public_api, overloaded_args(relevant_args), args, kwargs)


def is_tensor_like(inp: Any) -> bool:
    return hasattr(type(inp), "__torch_function__")
