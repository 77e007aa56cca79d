"""Hooks on the autograd graph, and on how it saves the tensors that `backward` needs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

from refflow.autograd.engine import running_pass
from refflow.core.autograd.edges import GradientEdge, get_gradient_edge
from refflow.core.autograd.nodes import Node
from refflow.core.dispatch.primitive_modes import Launch, kernel_mode
from refflow.core.state import thread
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Storage

__all__ = [
    "GradientEdge",
    "Node",
    "allow_mutation_on_saved_tensors",
    "disable_saved_tensors_hooks",
    "get_gradient_edge",
    "increment_version",
    "register_multi_grad_hook",
    "save_on_cpu",
    "saved_tensors_hooks",
]

_refusal: ContextVar[str | None] = ContextVar("refusal", default=None)
_allows_mutation = ContextVar("allows_mutation", default=False)


class saved_tensors_hooks:
    """Inside the block, this thread's ops save `pack_hook(tensor)` instead of the tensor.

    `unpack_hook` turns that value back into the tensor. Only the innermost block applies.
    """

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        if (message := _refusal.get()) is not None:
            raise RuntimeError(message)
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


@contextmanager
def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
    """Inside the block, any use of `saved_tensors_hooks` raises a `RuntimeError` with this text."""
    if thread.packers:
        raise RuntimeError(error_message)
    token = _refusal.set(error_message)
    try:
        yield
    finally:
        _refusal.reset(token)


class _Kept:
    """A saved tensor, which is replaced by its copy just before it would be overwritten."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


@contextmanager
def allow_mutation_on_saved_tensors() -> Iterator[None]:
    """Inside the block, a saved tensor is copied before an in-place op changes it.

    The backward pass must run inside the same block.
    """
    if _allows_mutation.get():
        raise RuntimeError("allow_mutation_on_saved_tensors contexts cannot be nested")
    by_storage = weakref.WeakKeyDictionary[Storage, weakref.WeakSet[_Kept]]()
    is_open = True

    def pack(tensor: Tensor) -> _Kept:
        kept = _Kept(tensor.detach())
        by_storage.setdefault(tensor._storage, weakref.WeakSet()).add(kept)
        return kept

    def unpack(kept: _Kept) -> Tensor:
        if not is_open:
            raise AssertionError(
                "backward was called outside the allow_mutation_on_saved_tensors block in which "
                "the graph was recorded"
            )
        return kept.tensor

    def copy_before_write(launch: Launch, tensors: Sequence[Tensor]) -> None:
        count = len(launch.call.results)
        for written in (*tensors[:count], *[tensors[count + at] for at in launch.call.mutated]):
            for kept in by_storage.pop(written._storage, ()):
                kept.tensor = kept.tensor.clone()
        launch.run(tensors)

    token = _allows_mutation.set(True)
    try:
        with saved_tensors_hooks(pack, unpack), kernel_mode(copy_before_write):
            yield
    finally:
        is_open = False
        _allows_mutation.reset(token)


class _MultiGradHook:
    """Collects the gradients of several tensors, separately for each backward pass."""

    def __init__(self, tensors: Sequence[Tensor], function: Callable[[Any], None], mode: str):
        self.function, self.mode = function, mode
        edges = [x._current_edge() for x in tensors]
        self.nodes = [edge and weakref.ref(edge[0]) for edge in edges]
        self.passes: dict[Any, tuple[set[int], list[Tensor | None]]] = {}
        self.handles = [
            x.register_hook(partial(self.receive, at)) for at, x in enumerate(tensors) if edges[at]
        ]

    def receive(self, position: int, grad: Tensor | None) -> None:
        running = running_pass()
        assert running is not None
        is_first = running not in self.passes
        if is_first:
            nodes = running.remaining_nodes() if self.mode == "all" else set()
            awaited = {at for at, node in enumerate(self.nodes) if node and node() in nodes}
            self.passes[running] = awaited, [None] * len(self.nodes)
            running.final_callbacks.append(partial(self.passes.__delitem__, running))
        awaited, grads = self.passes[running]
        if self.mode == "all":
            grads[position] = grad
            awaited.discard(position)
            if not awaited:
                self.function(grads)
        elif is_first:
            self.function(grad)

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def register_multi_grad_hook(
    tensors: Sequence[Tensor], fn: Callable[[Any], None], *, mode: str = "all"
) -> _MultiGradHook:
    """Calls `fn` once in each backward pass that reaches some of the tensors. Returns a handle.

    In mode "all", `fn` gets all their gradients once the last is known, with None for those that
    the pass does not compute. In mode "any", it gets the first gradient.
    """
    if mode not in ("all", "any"):
        raise ValueError(f"register_multi_grad_hook(): mode must be 'all' or 'any', not {mode!r}")
    return _MultiGradHook(list(tensors), fn, mode)
