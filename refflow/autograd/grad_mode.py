"""Turns autograd recording on and off for one thread, as a context manager or a decorator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from refflow.core.state import thread
from refflow.core.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class _DecoratorContextManager:
    """Makes a context manager a decorator too. Each call enters a new one, made by `clone`."""

    def clone(self) -> Any:
        return type(self)()

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.clone():
                return function(*args, **kwargs)

        @functools.wraps(function)
        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """Applies the mode while the generator runs, but not while it is suspended."""
            generator = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:
                try:
                    with self.clone():
                        item = resume(sent)
                except StopIteration as end:
                    return end.value
                try:
                    resume, sent = generator.send, (yield item)
                except BaseException as error:
                    resume, sent = generator.throw, error

        return cast(Function, generate if inspect.isgeneratorfunction(function) else call)


class _Mode(_DecoratorContextManager):
    def __init__(self, enabled: bool, inference: bool | None = None) -> None:
        self._wanted = enabled, inference
        self._outer: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._outer.append((thread.grad_enabled, thread.inference))
        enabled, inference = self._wanted
        thread.inference = thread.inference if inference is None else inference
        thread.grad_enabled = enabled and not thread.inference

    def __exit__(self, *error: object) -> None:
        thread.grad_enabled, thread.inference = self._outer[-1]
        del self._outer[-1]  # Do this last, because an interrupt may follow any call.

    def clone(self) -> Any:
        return _Mode(*self._wanted)


class _BareDecorator(_Mode):
    """Allows `@no_grad` as well as `@no_grad()`."""

    def __new__(cls, mode: Any = None) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)


class no_grad(_BareDecorator):
    """Disables recording, so that the results of ops do not require grad."""

    def __init__(self, function: Any = None, /) -> None:
        super().__init__(False)


class enable_grad(_BareDecorator):
    """Enables recording, even inside `no_grad`."""

    def __init__(self, function: Any = None, /) -> None:
        super().__init__(True)


class inference_mode(_BareDecorator):
    """Like `no_grad`, but `enable_grad` does not undo it, and it creates inference tensors.

    Outside the mode, such a tensor cannot be saved for backward, be changed in place or be made to
    require grad. Its clone is an ordinary tensor.
    """

    def __init__(self, mode: Any = True) -> None:
        super().__init__(not mode, bool(mode))


class set_grad_enabled(_Mode):
    """Sets grad mode immediately. As a context manager or a decorator, the change is temporary."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"set_grad_enabled(): mode must be a bool, not {mode!r}")
        super().__init__(mode)
        super().__enter__()

    def __enter__(self) -> None:
        if not self._outer:
            super().__enter__()

    def __call__(self, function: Function) -> Function:
        if self._outer:
            self.__exit__()
        return super().__call__(function)


def is_inference_mode_enabled() -> bool:
    return thread.inference


def is_inference(input: Tensor) -> bool:
    """Whether the tensor, or the one that it is a view of, was created in `inference_mode`."""
    return input.is_inference()
