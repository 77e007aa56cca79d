"""The table behind the `__torch_function__` of global tensors and of placements.

The handlers need those two classes, so they register here instead of being imported by them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from refflow.core.dispatch.op import Op

Handler = TypeVar("Handler", bound=Callable[..., Any])

_HANDLERS: dict[object, Callable[..., Any]] = {}


def handles(func: object) -> Callable[[Handler], Handler]:
    """Registers the handler of a function, which takes the same arguments as the function.

    The handler of `Op` receives every other call, as `(func, args, kwargs)`.
    """

    def register(handler: Handler) -> Handler:
        _HANDLERS[func] = handler
        return handler

    return register


def handle(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if handler := _HANDLERS.get(func):
        return handler(*args, **kwargs)
    return _HANDLERS[Op](func, args, kwargs)
