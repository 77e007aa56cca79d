"""CUDA streams, which run work in order, and events, which synchronise and time them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from refflow.core.dispatch.queues import flush_queue
from refflow.core.tensor import devices
from refflow.core.tensor.devices import Device
from refflow.cuda import gpus

if TYPE_CHECKING:
    from refflow._cuda.runtime.driver import Gpu
    from refflow._cuda.runtime.ordering import DriverEvent


class Stream:
    """A queue of work on one GPU. Inside a `with` block, it and its GPU are the current ones.

    It does not wait for the default stream unless told to. A lower `priority` runs first.
    """

    def __init__(self, device: Device | None = None, priority: int = 0) -> None:
        from refflow._cuda.runtime import ordering

        gpu = gpus.gpu_of(device)
        self._bind(gpu, ordering.side_stream(gpu, priority))

    def _bind(self, gpu: Gpu, handle: int) -> Stream:
        self._gpu, self.cuda_stream = gpu, handle
        self.device = devices.device("cuda", gpu.index)
        self._blocks: list[AbstractContextManager[None]] = []
        return self

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        """Makes future work on this stream wait for all work submitted to `stream` so far."""
        self.wait_event(stream.record_event())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        """Whether all of its work is done."""
        flush_queue()
        return self._gpu.is_done("cuStreamQuery", self.cuda_stream)

    def synchronize(self) -> None:
        """Waits for its work, and raises the error of any kernel that has failed."""
        from refflow._cuda.runtime import failures

        flush_queue()
        self._gpu.call("cuStreamSynchronize", self.cuda_stream)
        failures.check(self._gpu, self.cuda_stream)

    def __enter__(self) -> Stream:
        block = stream(self)
        block.__enter__()
        self._blocks.append(block)
        return self

    def __exit__(self, *error: object) -> None:
        self._blocks.pop().__exit__(None, None, None)

    def __cuda_stream__(self) -> tuple[int, int]:
        """Returns the protocol version and the handle, which is how cuda-python accepts
        a stream.
        """
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stream):
            return NotImplemented
        return (self.device, self.cuda_stream) == (other.device, other.cuda_stream)

    def __hash__(self) -> int:
        return hash((self.device, self.cuda_stream))

    def __repr__(self) -> str:
        return f"<refflow.cuda.Stream {self.cuda_stream:#x} on {self.device}>"


class Event:
    """A marker in a stream's work. It belongs to the GPU on which it is first recorded.

    With `blocking`, a thread that waits for the event sleeps instead of spinning.
    """

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("an event cannot be shared between processes")
        self._is_timed, self._sleeps = enable_timing, blocking
        self._marker: DriverEvent | None = None

    @property
    def device(self) -> devices.device | None:
        return devices.device("cuda", self._marker.gpu.index) if self._marker else None

    def record(self, stream: Stream | None = None) -> None:
        from refflow._cuda.runtime.ordering import DriverEvent

        stream = stream or current_stream()
        self._marker = self._marker or DriverEvent(stream._gpu, self._is_timed, self._sleeps)
        if self.device is not stream.device:
            raise RuntimeError(f"the event is on {self.device}, but the stream on {stream.device}")
        flush_queue()
        self._marker.record(stream.cuda_stream)

    def wait(self, stream: Stream | None = None) -> None:
        """Makes the stream wait for this event, without blocking the host."""
        if self._marker:
            stream = stream or current_stream()
            flush_queue()
            self._marker.hold_back(stream._gpu, stream.cuda_stream)

    def query(self) -> bool:
        """Whether the work before it is done."""
        return not self._marker or self._marker.is_reached()

    def synchronize(self) -> None:
        if self._marker:
            self._marker.wait()

    def elapsed_time(self, end_event: Event) -> float:
        """Returns the milliseconds from this event to `end_event`."""
        start, end = self._marker, end_event._marker
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("elapsed_time(): both events need enable_timing=True")
        if not (start and end):
            raise ValueError("elapsed_time(): both events must have been recorded")
        if not (start.is_reached() and end.is_reached()):
            raise RuntimeError("elapsed_time(): an event is not reached yet; synchronize first")
        return float(start.gpu.call("cuEventElapsedTime", start.handle, end.handle)[0])


def current_stream(device: Device | None = None) -> Stream:
    """Returns the stream to which this thread submits work on that GPU."""
    gpu = gpus.gpu_of(device)
    return object.__new__(Stream)._bind(gpu, gpu.stream)


def default_stream(device: Device | None = None) -> Stream:
    return object.__new__(Stream)._bind(gpus.gpu_of(device), 0)


def set_stream(stream: Stream | None) -> None:
    """Makes the stream and its GPU the current ones."""
    if stream is not None:
        flush_queue()
        gpus.set_device(stream.device)
        stream._gpu.use_stream(stream.cuda_stream)


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Like `with stream:`, but None is allowed and changes nothing."""
    if stream is None:
        yield
        return
    gpu, outer = stream._gpu, stream._gpu.stream
    with gpus.device(None if gpu.index == devices.current_gpu() else gpu.index):
        flush_queue()
        gpu.use_stream(stream.cuda_stream)
        try:
            yield
        finally:
            flush_queue()
            gpu.use_stream(outer)
