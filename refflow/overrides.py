"""For functions of your own that let their arguments take over, by `__torch_function__`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from refflow.core.overriding import DisableTorchFunctionSubclass, hand_over, overriders

__all__ = [
    "DisableTorchFunctionSubclass",
    "handle_torch_function",
    "has_torch_function",
    "has_torch_function_unary",
    "has_torch_function_variadic",
    "is_tensor_like",
]


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether any of them would take over an op. A plain tensor or a parameter would not."""
    return bool(overriders(relevant_args))


def has_torch_function_variadic(*relevant_args: Any) -> bool:
    return has_torch_function(relevant_args)


has_torch_function_unary = has_torch_function_variadic


def handle_torch_function(
    public_api: Callable[..., Any], relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """Offers the call `public_api(*args, **kwargs)` to each of `relevant_args` that overrides."""
    return hand_over(public_api, overriders(relevant_args), args, kwargs)


def is_tensor_like(inp: Any) -> bool:
    return hasattr(type(inp), "__torch_function__")
