"""Function modes and `__torch_function__`, which intercept a public op before its body runs.

The modes on the thread's stack are asked first, starting with the innermost. The arguments whose
classes define `__torch_function__` are asked after them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar, cast

from refflow.core.state import thread

TENSOR_TYPES: set[type] = set()
"""`Tensor` and the subclasses that override no op, such as `Parameter`."""

USER_PRIORITY = 2

Function = TypeVar("Function", bound=Callable[..., Any])


class TorchFunctionMode:
    """Inside a `with` block, this thread's ops call `__torch_function__` instead of running.

    The mode is taken off the stack during that call, so `func(*args, **kwargs)` continues with the
    next mode or with the op itself. Enter the mode again to see the ops that the handler calls.
    """

    # A mode with a lower priority runs closer to the op, regardless of when it was entered.
    priority: ClassVar[int] = USER_PRIORITY

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __torch_function__")

    def __enter__(self) -> Self:
        thread.function_modes = tuple(sorted((*thread.function_modes, self), key=_priority))
        return self

    def __exit__(self, *error: object) -> None:
        thread.function_modes = without_last(thread.function_modes, self)


_priority = attrgetter("priority")


def without_last(stack: tuple[Any, ...], mode: object) -> tuple[Any, ...]:
    """Removes the innermost occurrence of a mode from a stack. It need not be on top."""
    for position in range(len(stack) - 1, -1, -1):
        if stack[position] is mode:
            return stack[:position] + stack[position + 1 :]
    return stack


def call_mode(func: Callable[..., Any], overloaded: Sequence[Any], args: Any, kwargs: Any) -> Any:
    """Passes a call to the innermost function mode."""
    stack = thread.function_modes
    types = tuple([type(each) for each in overloaded])
    try:
        thread.function_modes = stack[:-1]
        result = stack[-1].__torch_function__(func, types, args, kwargs)
    finally:
        thread.function_modes = stack
    if result is NotImplemented:
        return call_overloads(func, overloaded, args, kwargs)
    return result


def overloaded_args(values: Iterable[Any]) -> list[Any]:
    """Returns one argument of each class that overrides ops.

    They are in order from left to right, except that a subclass comes before its base class.
    """
    found: list[Any] = []
    _find_overloaded(values, found)
    if not found or thread.overrides:
        return found
    # Overrides are disabled, but sparse tensors keep theirs because they have no strided memory.
    return [each for each in found if getattr(each, "_is_sparse_layout", False)]


def _find_overloaded(values: Iterable[Any], found: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if kind is int or kind is slice or value is None or kind in TENSOR_TYPES:
            continue
        if isinstance(value, (tuple, list)):
            _find_overloaded(value, found)
        elif hasattr(kind, "__torch_function__") and kind not in [type(each) for each in found]:
            bases = [at for at, other in enumerate(found) if isinstance(value, type(other))]
            found.insert(bases[0] if bases else len(found), value)


def call_overloads(
    func: Callable[..., Any], overloaded: Sequence[Any], args: Any, kwargs: Any
) -> Any:
    """Calls each argument's `__torch_function__` until one does not return `NotImplemented`."""
    types = tuple([type(each) for each in overloaded])
    for argument in overloaded:
        result = argument.__torch_function__(func, types, args, kwargs)
        if result is not NotImplemented:
            return result
    names = ", ".join([kind.__name__ for kind in types]) or "the active modes"
    raise TypeError(f"no __torch_function__ of {names} implements {func.__name__}")


def call_overridable(func: Callable[..., Any], operands: Any, args: tuple[Any, ...]) -> Any:
    """Calls `func(*args)`, unless the class of an operand overrides the call.

    This serves the steps of training that are not ops: a backward pass, a custom `Function` and an
    optimizer's update. PyTorch does not pass most of them to `__torch_function__`, so only classes
    that set `_overrides_training` are asked.
    """
    overloaded = overloaded_args(operands)
    if overloaded:
        overloaded = [each for each in overloaded if hasattr(each, "_overrides_training")]
    return call_overloads(func, overloaded, args, {}) if overloaded else func(*args)


def exportable(function: Function) -> Function:
    """Lets the ONNX exporter intercept a function that is not an op.

    The call goes to the first function mode that has a `call_exportable` method, if there is one.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for mode in thread.function_modes:
            if handler := getattr(mode, "call_exportable", None):
                return handler(function, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)


def disabled(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_function__` of a subclass that ops treat as a plain tensor."""
    with DisableTorchFunctionSubclass():
        return func(*args, **(kwargs or {}))


class DisableTorchFunctionSubclass:
    """Inside the block, this thread's ops treat every subclass of `Tensor` as a plain tensor."""

    def __enter__(self) -> None:
        self._outer, thread.overrides = thread.overrides, False

    def __exit__(self, *error: object) -> None:
        thread.overrides = self._outer


class DisableTorchFunction:
    """Inside the block, neither subclasses nor the program's function modes override ops."""

    def __enter__(self) -> None:
        self._outer = thread.overrides, thread.function_modes
        builtin = [mode for mode in thread.function_modes if mode.priority < USER_PRIORITY]
        thread.overrides, thread.function_modes = False, tuple(builtin)

    def __exit__(self, *error: object) -> None:
        thread.overrides, thread.function_modes = self._outer
