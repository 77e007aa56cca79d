"""A call's arguments as a key: all about them that an op may act on before it sees values."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from refflow.core.devices import device
from refflow.core.dtypes import dtype
from refflow.core.layout import Layout
from refflow.core.modes import thread
from refflow.core.tensor import TENSOR_TYPES, Tensor

OWN_KEYS = {int, str, type(None), type(...), dtype, device, Layout}
_MUTABLE = object()
_LONGEST_KEY = 64


def describe(arguments: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """A key that is equal only for arguments that an op treats alike. Collects their tensors."""
    key: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind in TENSOR_TYPES:
            key.append(argument._layout)
            tensors.append(argument)
        else:
            key.append(argument if kind in OWN_KEYS else key_of(argument, tensors))
    return tuple(key)


def key_of(argument: Any, tensors: list[Tensor]) -> Any:
    """The key of an argument that is neither a tensor nor its own key."""
    kind = type(argument)
    if kind is bool or (kind is float and argument):
        return kind, argument  # True == 1 == 1.0, but they promote differently
    if kind is tuple:
        return describe(argument, tensors)
    if isinstance(argument, (tuple, list)):
        return kind, describe(argument, tensors)
    if kind is slice:
        return kind, describe((argument.start, argument.stop, argument.step), tensors)
    if kind is dict:
        return kind, tuple(argument), describe(argument.values(), tensors)
    if isinstance(argument, Tensor):  # of a class that overrides ops
        tensors.append(argument)
        return (Tensor, argument._layout) if thread.overrides else argument._layout
    if isinstance(argument, (float, complex, np.inexact)):
        return kind, repr(argument)  # 0.0 == -0.0
    return (kind, argument) if isinstance(argument, Hashable) else _MUTABLE


def is_worth_keeping(key: Any) -> bool:
    """Not if the arguments are data, such as an array or a long list of indices."""
    if type(key) is tuple:
        return len(key) <= _LONGEST_KEY and all(map(is_worth_keeping, key))
    return key is not _MUTABLE


def substitute(value: Any, tensors: Iterator[Tensor]) -> Any:
    """`value`, with each tensor in it replaced by the next of `tensors`."""
    if isinstance(value, Tensor):
        return next(tensors)
    if type(value) is slice:
        return slice(*substitute([value.start, value.stop, value.step], tensors))
    if type(value) is dict:
        return {name: substitute(item, tensors) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([substitute(item, tensors) for item in value])
    return value
