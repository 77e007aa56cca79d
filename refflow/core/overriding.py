"""`__torch_function__`: an argument's class takes over the op that it is passed to.

No op looks for such arguments. They are not among `TENSOR_TYPES`, so their call finds no plan, and
only then is it handed over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from refflow.core.modes import thread


def disabled(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_function__` of a subclass that ops treat as a plain tensor, as `Parameter`."""
    with DisableTorchFunctionSubclass():
        return func(*args, **(kwargs or {}))


class DisableTorchFunctionSubclass:
    """In the block, this thread's ops treat every subclass of `Tensor` as a plain tensor."""

    def __enter__(self) -> None:
        self._outer, thread.overrides = thread.overrides, False

    def __exit__(self, *error: object) -> None:
        thread.overrides = self._outer


TENSOR_TYPES: set[type] = set()
"""`Tensor` and the subclasses that override no op. A look-up is quicker than `isinstance`."""


def _members(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _members(value)
        else:
            yield value


def overriders(values: Iterable[Any]) -> list[Any]:
    """One value of each class that overrides ops: from left to right, but subclasses first."""
    found: list[Any] = []
    for value in _members(values) if thread.overrides else ():
        kind = type(value)
        if kind in TENSOR_TYPES or not hasattr(kind, "__torch_function__"):
            continue
        if kind not in map(type, found):
            bases = [at for at, other in enumerate(found) if isinstance(value, type(other))]
            found.insert(bases[0] if bases else len(found), value)
    return found


def hand_over(func: Callable[..., Any], takers: Sequence[Any], args: Any, kwargs: Any) -> Any:
    """The answer of the first of `takers` that has one."""
    types = tuple(map(type, takers))
    for taker in takers:
        result = taker.__torch_function__(func, types, args, kwargs)
        if result is not NotImplemented:
            return result
    names = ", ".join(kind.__name__ for kind in types)
    raise TypeError(f"no __torch_function__ of {names} implements {func.__name__}")
