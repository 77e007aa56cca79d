"""CUDA Graphs, which record several launches once and submit them to the driver as one.

A recording holds addresses. Weights keep theirs, and so usually do the tensors that a loop frees
and allocates in turn. A tensor that turns out to move gets a fixed buffer, its home, and is copied
there and back.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from refflow._cuda.runtime import failures, memory, residency
from refflow._cuda.runtime.driver import DriverError, Gpu, gpu_of
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import device
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.storage import OutOfMemoryError, Storage
from refflow.core.tensor.tensor import wrap

_NON_BLOCKING = 1
_recording = threading.Lock()  # Each GPU has only one recording stream.

Stage = Callable[[list[Tensor]], None]


class Stretch:
    """Runs stages on a list of tensors, as a CUDA Graph once they have run without one.

    `sizes` maps the position of each tensor that they use to its size in bytes.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        on: device,
        sizes: Mapping[int, int],
        written: Collection[int],
    ) -> None:
        self.stages, self.device, self.gpu = stages, on, gpu_of(on)
        self.sizes, self.written = sizes, [at for at in sizes if at in written]
        self.is_warm = self.is_refused = False
        self.recording: _Recording | None = None
        self.stream = 0
        self.addresses: dict[int, int] = {}  # The addresses that the recording holds.
        self.homes: dict[int, memory.Buffer] = {}
        self._lock = threading.Lock()

    def __call__(self, tensors: list[Tensor]) -> None:
        if self._can_launch(tensors) and self._lock.acquire(False):
            try:
                if self._launch(tensors):
                    return
            finally:
                self._lock.release()
        for stage in self.stages:
            stage(tensors)
        self.is_warm = True  # Now the kernels are compiled, and their tables uploaded.

    def _can_launch(self, tensors: list[Tensor]) -> bool:
        is_same_stream = not self.recording or self.stream == self.gpu.stream
        is_shared = any(tensors[at]._storage.loans for at in self.written)
        return self.is_warm and not self.is_refused and is_same_stream and not is_shared

    def _launch(self, tensors: list[Tensor]) -> bool:
        on, sizes = self.gpu, self.sizes
        places = {at: _place(tensors[at], size, self.device) for at, size in sizes.items()}
        moved = [at for at, known in self.addresses.items() if places[at].address != known]
        if moved or not self.recording:
            self.recording, self.stream = None, on.stream
            try:
                self.homes |= {at: memory.Buffer(sizes[at], on) for at in moved}
                self.addresses = {at: places[at].address for at in sizes if at not in self.homes}
                self.recording = _Recording(on, self.stages, self._stand_ins(tensors))
            except (DriverError, OutOfMemoryError, memory.RecordingError):
                self.is_refused, self.homes = True, {}
                return False
        for at, home in self.homes.items():
            if not getattr(places[at].buffer, "is_blank", False):
                on.call("cuMemcpyDtoDAsync", home.address, places[at].address, sizes[at], on.stream)
        self.recording.launch()
        for at in self.written:
            if at in self.homes:
                home = self.homes[at]
                on.call("cuMemcpyDtoDAsync", places[at].address, home.address, sizes[at], on.stream)
            residency.written(tensors[at], places[at])
            tensors[at]._storage.writes += 1
        return True

    def _stand_ins(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns tensors with no host copy, so that no kernel can freeze a value into the
        recording.
        """
        stand_ins = list(tensors)
        for at, size in self.sizes.items():
            copy = residency.DeviceCopy.__new__(residency.DeviceCopy)
            copy.borrow(
                self.homes[at].address if at in self.homes else self.addresses[at], size, self.gpu
            )
            copy.is_blank, copy.is_lent, copy.uploaded_at = False, False, None
            storage = Storage(size)
            storage.remote = copy
            stand_ins[at] = wrap(storage, 0, tensors[at]._desc)
        return stand_ins


def _place(x: Tensor, size: int, on: device) -> residency.Location:
    """Returns where the `size` bytes of a tensor are on the GPU, after any upload."""
    return residency.to_read(wrap(x._storage, x._offset, dense([size], dtypes.uint8, on)))


class _Recording:
    def __init__(self, on: Gpu, stages: Sequence[Stage], tensors: list[Tensor]) -> None:
        self.gpu, self.handle = on, None
        with _recording, _on_recording_stream(on) as (stream, self.scratch):
            on.call(
                "cuStreamBeginCapture",
                stream,
                on.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
            )
            try:
                for stage in stages:
                    stage(tensors)
            finally:
                self.may_fail = failures.forget(on)
                (graph,) = on.call("cuStreamEndCapture", stream)
        try:
            (self.handle,) = on.call("cuGraphInstantiate", graph, 0)
        finally:
            on.call("cuGraphDestroy", graph)

    def launch(self) -> None:
        self.gpu.call("cuGraphLaunch", self.handle, self.gpu.stream)
        if self.may_fail:
            failures.expect()

    def __del__(self) -> None:
        # It may never have been created, or the process is a fork or is exiting.
        with suppress(Exception):
            self.gpu.call("cuGraphExecDestroy", self.handle)


@cache
def _recording_stream(on: Gpu) -> int:
    return int(on.call("cuStreamCreateWithPriority", _NON_BLOCKING, 0)[0])


@contextmanager
def _on_recording_stream(on: Gpu) -> Iterator[tuple[int, Any]]:
    """Switches to a stream that can be recorded, which the default one cannot.

    Yields it with the list of the kernels' scratch memory.
    """
    stream, home = _recording_stream(on), on.stream
    on.side_streams.append(stream)
    on.use_stream(stream)
    try:
        with memory.pool_of(on).keeping(stream, home) as scratch:
            yield stream, scratch
    finally:
        on.side_streams.remove(stream)
        on.use_stream(home)
        on.enter()
