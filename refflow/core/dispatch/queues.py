"""The hook through which `refflow/graph/` postpones or records kernels.

While a compiled function runs, its thread has a `Queue`, which is offered each kernel after
autograd has seen the call. Anything else that is about to use a tensor's memory, in any thread,
first lets the open queues run the work that concerns that memory. While no queue is open, all of
this costs one test of `open_queues`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from refflow.core.state import current_thread

if TYPE_CHECKING:
    from refflow.core.dispatch.backend import Backend
    from refflow.core.dispatch.primitive import Primitive
    from refflow.core.tensor.storage import Storage
    from refflow.core.tensor.tensor import Tensor

CONSTANT = "constant"
"""The `mark` of a storage that holds a Python number, and that nobody will write to."""

EXPOSED = "exposed"
"""The `mark` of a storage whose address was handed out, so that its writes cannot be counted."""

# `Queue.add` returns one of these. `TAKEN` means that the queue has taken care of the call, and
# `RUN_NOW` that the caller must run the kernel. `DECOMPOSE` means that the primitive is a
# decomposition without a kernel, so the caller must run its formula.
TAKEN, RUN_NOW, DECOMPOSE = range(3)


class Queue:
    """The interface of a queue. This base class takes no calls."""

    forbids_breaks = False  # Whether it is an error for Python to read a computed value.

    def add(
        self,
        primitive: Primitive,
        backend: Backend,
        outputs: list[Any],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        written: list[Tensor],
    ) -> int:
        """Offers a call. To take it, a queue replaces each `TensorMeta` in `outputs` by a tensor.

        `written` lists the existing tensors that the call writes to.
        """
        return RUN_NOW

    def before_kernel(self, read: list[Tensor], written: list[Tensor]) -> None:
        """Is called before a kernel that is not in this queue runs on these tensors."""

    def before_host_access(self, storage: Storage) -> None:
        """Is called before Python or another library reads or writes the storage's bytes."""

    def flush(self) -> None:
        """Runs everything that is queued."""

    def note_side_effect(self, description: str) -> None:
        """Is called on a side effect that running the same kernels again would not repeat."""


BYPASS = Queue()
"""A thread's queue while it runs kernels. The kernels' reads and writes need no further checks."""

open_queues: list[Queue] = []
"""The queues of all threads."""


@contextmanager
def opened(queue: Queue) -> Iterator[None]:
    """Makes `queue` this thread's queue for the duration of a block."""
    state = current_thread()
    outer, state.queue = state.queue, queue
    open_queues.append(queue)
    try:
        yield
    finally:
        state.queue = outer
        if queue in open_queues:  # A forked child has closed it already.
            open_queues.remove(queue)


@contextmanager
def bypassed() -> Iterator[None]:
    """In this block, the thread uses memory without telling any queue."""
    state = current_thread()
    outer, state.queue = state.queue, BYPASS
    try:
        yield
    finally:
        state.queue = outer


def current_queue() -> Queue | None:
    """This thread's queue, if it is running compiled or traced code."""
    queue = current_thread().queue
    return None if queue is BYPASS else queue


def forbids_breaks() -> bool:
    """Whether the running code must not read values, so that optional checks should be skipped."""
    queue = current_queue()
    return queue is not None and queue.forbids_breaks


def before_host_access(storage: Storage) -> None:
    if current_thread().queue is not BYPASS:
        for queue in tuple(open_queues):
            queue.before_host_access(storage)


def flush_queue() -> None:
    """Runs what this thread has queued. Call it before waiting for a device or changing streams."""
    if queue := current_queue():
        queue.flush()


def note_side_effect(description: str) -> None:
    """Tells a tracer that the code does something which a static graph could not repeat."""
    if queue := current_queue():
        queue.note_side_effect(description)


def _flush_all() -> None:
    if current_thread().queue is not BYPASS:
        for queue in tuple(open_queues):
            queue.flush()


def _close_all() -> None:
    open_queues.clear()
    current_thread().queue = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_flush_all, after_in_child=_close_all)
