"""Forward-mode autograd with dual tensors, each of which is a value together with a tangent."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from refflow.autograd.forward_mode import ForwardMode
from refflow.core.tensor import Tensor

__all__ = [
    "UnpackedDualTensor",
    "dual_level",
    "enter_dual_level",
    "exit_dual_level",
    "make_dual",
    "unpack_dual",
]


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


class _Thread(threading.local):
    mode: ForwardMode | None = None


_thread = _Thread()


def enter_dual_level() -> int:
    """Starts forward-mode differentiation in this thread, and returns the level, which is 0."""
    if _thread.mode is not None:
        raise RuntimeError("Nested forward mode AD is not supported; nest func.jvp instead")
    _thread.mode = ForwardMode().__enter__()
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """Ends forward-mode differentiation, and deletes every tangent."""
    mode = _mode("exit_dual_level", level)
    mode.__exit__()
    mode.close()
    _thread.mode = None


@contextmanager
def dual_level() -> Iterator[int]:
    """Inside the block, ops on dual tensors compute the tangents of their results too."""
    level = enter_dual_level()
    try:
        yield level
    finally:
        exit_dual_level()


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """Returns a tensor that shares the memory and the history of `tensor`, and has this tangent."""
    mode = _mode("make_dual", level)
    for name, x in ("primal", tensor), ("tangent", tangent):
        if not x.dtype.is_inexact:
            raise ValueError(f"make_dual(): the {name} must be floating or complex, not {x.dtype}")
    if tangent.shape != tensor.shape:
        raise RuntimeError(
            f"make_dual(): the tangent has a different size, {tuple(tangent.shape)}, than its "
            f"tensor, {tuple(tensor.shape)}"
        )
    if mode.involves([tangent]):
        raise RuntimeError("make_dual(): the tangent must not have a tangent of its own")
    return mode.with_tangent(tensor, tangent)


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """Returns a tensor's value without a tangent, and its tangent or None."""
    if _thread.mode is None or (tangent := _mode("unpack_dual", level).tangent(tensor)) is None:
        return UnpackedDualTensor(tensor, None)
    return UnpackedDualTensor(_thread.mode.with_tangent(tensor, None), tangent)


def _mode(caller: str, level: int | None) -> ForwardMode:
    if _thread.mode is None or level not in (None, 0):
        raise RuntimeError(f"{caller}(): no such dual level is open; use `with dual_level():`")
    return _thread.mode
