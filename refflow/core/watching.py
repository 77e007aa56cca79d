"""Lets a tool stand between each step and its kernel: to time it, or to check it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from refflow.core.modes import thread, unusual
from refflow.core.tensor import Tensor

if TYPE_CHECKING:
    from refflow.core.backend import Backend, Kernel
    from refflow.core.primitive import Call


class Launch(NamedTuple):
    call: Call
    backend: Backend
    kernel: Kernel
    is_own: bool  # else the backend has no kernel, and `kernel` runs the reference

    def run(self, tensors: Sequence[Tensor]) -> None:
        """Runs the kernel, through the watchers that are further out."""
        if not (watchers := thread.watchers):
            self.kernel(*tensors)
            return
        thread.watchers = watchers[:-1]
        try:
            watchers[-1](self, tensors)
        finally:
            thread.watchers = watchers


Watcher = Callable[[Launch, Sequence[Tensor]], None]
"""Is given the results and the operands in place of the kernel, and must `run` the launch."""


def watched(call: Call, backend: Backend, kernel: Kernel, is_own: bool = True) -> Kernel:
    """The kernel for a step that is being made now. Only under a watcher does it cost anything."""
    if not thread.watchers:
        return kernel
    launch = Launch(call, backend, kernel, is_own)
    return lambda *tensors: launch.run(tensors)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    """Adds a watcher of this thread's kernels. With None, nobody watches."""
    outer = thread.watchers
    thread.watchers = (*outer, watcher) if watcher else ()
    unusual.append(None)
    try:
        yield
    finally:
        thread.watchers = outer
        unusual.pop()
