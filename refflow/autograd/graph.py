"""Hooks that control how the autograd graph saves the tensors that `backward` needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from refflow.core.autograd.nodes import Node
from refflow.core.state import thread
from refflow.core.tensor import Tensor

__all__ = ["Node", "increment_version", "save_on_cpu", "saved_tensors_hooks"]


class saved_tensors_hooks:
    """Inside the block, this thread's ops save `pack_hook(tensor)` instead of the tensor.

    `unpack_hook` turns that value back into the tensor. Only the innermost block applies.
    """

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        thread.packers += ((self.pack_hook, self.unpack_hook),)

    def __exit__(self, *error: object) -> None:
        thread.packers = thread.packers[:-1]


class save_on_cpu(saved_tensors_hooks):
    """Keeps saved tensors on the host until the backward pass, which saves GPU memory."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda x: (x.detach().cpu(), x.device), lambda kept: kept[0].to(kept[1]))


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Tells autograd about a write that it could not see, such as one through NumPy."""
    for each in [tensor] if isinstance(tensor, Tensor) else tensor:
        each._counter.version += 1
        each._storage.writes += 1
