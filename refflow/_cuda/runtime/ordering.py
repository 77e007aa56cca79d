"""Creating streams, and making one wait for another without blocking the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from refflow._cuda.runtime.driver import Gpu

STREAMS_KEPT = 32  # For each GPU and priority. Later requests reuse them in turn.
_NON_BLOCKING = 1
_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2


class DriverEvent:
    """A CUDA event, which marks a point in a stream's work."""

    def __init__(self, gpu: Gpu, timed: bool = False, sleeps: bool = False) -> None:
        self.gpu = gpu
        flags = (0 if timed else _DISABLE_TIMING) | (_BLOCKING_SYNC if sleeps else 0)
        (self.handle,) = gpu.call("cuEventCreate", flags)

    def record(self, stream: int) -> DriverEvent:
        self.gpu.call("cuEventRecord", self.handle, stream)
        return self

    def hold_back(self, gpu: Gpu, stream: int) -> None:
        """Makes the stream's later work wait until this point has been reached."""
        gpu.call("cuStreamWaitEvent", stream, self.handle, 0)

    def is_reached(self) -> bool:
        return self.gpu.is_done("cuEventQuery", self.handle)

    def wait(self) -> None:
        self.gpu.call("cuEventSynchronize", self.handle)

    def __del__(self) -> None:
        with suppress(Exception):  # The process may be a fork or be exiting.
            self.gpu.call("cuEventDestroy", self.handle)


_pools: dict[tuple[Gpu, int], list[int]] = defaultdict(list)
_published: dict[Gpu, DriverEvent] = {}

unqueued: set[Callable[[], object]] = set()
"""Functions that finish queueing work which the program has started, such as a transfer."""


def queue_everything() -> None:
    """Must be called before the host waits for all of a GPU's work."""
    while unqueued:
        unqueued.pop()()


def follow(gpu: Gpu, stream: int, leader_gpu: Gpu, leader: int) -> None:
    """Makes a stream wait for all the work that another has been given so far."""
    if (gpu, stream) != (leader_gpu, leader):
        DriverEvent(leader_gpu).record(leader).hold_back(gpu, stream)


def publish(gpu: Gpu) -> None:
    """Makes every stream wait for this thread's work so far.

    This is called after work that the program did not ask for and so cannot order, such as a late
    upload.
    """
    if gpu.side_streams:
        marker = _published[gpu] = DriverEvent(gpu).record(gpu.stream)
        for stream in (0, *gpu.side_streams):
            marker.hold_back(gpu, stream)


def side_stream(gpu: Gpu, priority: int) -> int:
    """Returns a stream.

    None is ever destroyed, since cached memory and libraries may refer to it.
    """
    pool = _pools[gpu, priority]
    if len(pool) == STREAMS_KEPT:
        pool.append(pool.pop(0))
    else:
        pool.append(int(gpu.call("cuStreamCreateWithPriority", _NON_BLOCKING, priority)[0]))
        if gpu not in _published:  # Until now, all work was on the default stream.
            _published[gpu] = DriverEvent(gpu).record(0)
        _published[gpu].hold_back(gpu, pool[-1])
        gpu.side_streams.append(pool[-1])
    return pool[-1]
