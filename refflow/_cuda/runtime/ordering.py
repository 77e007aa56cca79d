"""Making streams, and making one wait for another without the host waiting for either."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from refflow._cuda.runtime.driver import Gpu

STREAMS_KEPT = 32  # for each GPU and priority; later requests share them, in turn
_NON_BLOCKING = 1
_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2


class Marker:
    """An event: a point in a stream's work."""

    def __init__(self, gpu: Gpu, timed: bool = False, sleeps: bool = False) -> None:
        self.gpu = gpu
        flags = (0 if timed else _DISABLE_TIMING) | (_BLOCKING_SYNC if sleeps else 0)
        (self.handle,) = gpu.call("cuEventCreate", flags)

    def record(self, stream: int) -> Marker:
        self.gpu.call("cuEventRecord", self.handle, stream)
        return self

    def hold_back(self, gpu: Gpu, stream: int) -> None:
        """The stream's later work starts only when this point has been reached."""
        gpu.call("cuStreamWaitEvent", stream, self.handle, 0)

    def is_reached(self) -> bool:
        return self.gpu.is_done("cuEventQuery", self.handle)

    def wait(self) -> None:
        self.gpu.call("cuEventSynchronize", self.handle)

    def __del__(self) -> None:
        with suppress(Exception):  # the process is a fork or is ending
            self.gpu.call("cuEventDestroy", self.handle)


_pools: dict[tuple[Gpu, int], list[int]] = defaultdict(list)
_published: dict[Gpu, Marker] = {}


def follow(gpu: Gpu, stream: int, leader_gpu: Gpu, leader: int) -> None:
    """Makes a stream wait for all that another has been given so far."""
    if (gpu, stream) != (leader_gpu, leader):
        Marker(leader_gpu).record(leader).hold_back(gpu, stream)


def publish(gpu: Gpu) -> None:
    """Makes every stream wait for this thread's work so far.

    It follows work that the program did not ask for, and so cannot order: a late upload, say.
    """
    if gpu.side_streams:
        marker = _published[gpu] = Marker(gpu).record(gpu.stream)
        for stream in (0, *gpu.side_streams):
            marker.hold_back(gpu, stream)


def side_stream(gpu: Gpu, priority: int) -> int:
    """Streams are never destroyed, since cached memory and other libraries may refer to them."""
    pool = _pools[gpu, priority]
    if len(pool) == STREAMS_KEPT:
        pool.append(pool.pop(0))
    else:
        pool.append(int(gpu.call("cuStreamCreateWithPriority", _NON_BLOCKING, priority)[0]))
        if gpu not in _published:  # until now, all work was on the default stream
            _published[gpu] = Marker(gpu).record(0)
        _published[gpu].hold_back(gpu, pool[-1])
        gpu.side_streams.append(pool[-1])
    return pool[-1]
