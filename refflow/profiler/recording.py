"""The profiler, which times the kernels that one thread runs."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from pathlib import Path
from time import perf_counter
from typing import Self

from refflow import cuda
from refflow.core.dispatch.primitive_modes import KernelMode, Launch, region
from refflow.core.tensor import Tensor
from refflow.profiler.events import Event, EventList


class ProfilerActivity(Enum):
    CPU = 0
    CUDA = 2


class ProfilerAction(Enum):
    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], ProfilerAction]:
    """Returns a schedule whose cycles wait, warm up and record. `repeat=0` repeats forever."""
    if min(wait, warmup, active - 1, repeat, skip_first) < 0:
        raise AssertionError("schedule(): active must be positive, and no count may be negative")
    cycle = [ProfilerAction.NONE] * wait + [ProfilerAction.WARMUP] * warmup
    cycle += [ProfilerAction.RECORD] * (active - 1) + [ProfilerAction.RECORD_AND_SAVE]

    def action(step: int) -> ProfilerAction:
        done, place = divmod(step - skip_first, len(cycle))
        return ProfilerAction.NONE if done < 0 or 0 < repeat <= done else cycle[place]

    return action


def computer_of(launch: Launch) -> str:
    """Returns the name of the backend that computes a launch, which is "reference" for
    a fallback.
    """
    name = launch.backend.name
    return name if launch.is_own or name == "meta" else "reference"


class _Recorder(KernelMode):
    """The kernel mode that records events."""

    def __init__(self, record_shapes: bool, profile_memory: bool) -> None:
        self.record_shapes, self.profile_memory = record_shapes, profile_memory
        self.events = EventList()
        self.open: list[Event] = []

    def launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        call, backend = launch.call, launch.backend.name
        event = Event(call.primitive.name, computer_of(launch), computer_of(launch) != backend)
        if self.record_shapes:
            event.input_shapes = [list(meta.shape) for meta in call.inputs]
        if self.profile_memory:
            event.cpu_memory_usage = sum(meta.nbytes for meta in call.results)
        self.begin(event)
        try:
            launch.run(tensors)
            if backend == "cuda":
                cuda.synchronize(call.results[0].device.index)
        finally:
            self.end()

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        self.begin(Event(name))
        try:
            yield
        finally:
            self.end()

    def begin(self, event: Event) -> None:
        self.events.append(event)
        self.open.append(event)
        event.start = perf_counter() * 1e6

    def end(self) -> None:
        now, event = perf_counter() * 1e6, self.open.pop()
        event.cpu_time_total = now - event.start
        event.self_cpu_time_total += event.cpu_time_total
        if self.open:
            self.open[-1].self_cpu_time_total -= event.cpu_time_total


@contextmanager
def record_function(name: str, args: str | None = None) -> Iterator[None]:
    """Gives a block or a function its own row. Its self time is the time outside kernels."""
    with region(name):
        yield


class profile:
    """Times each primitive that this thread runs, whatever `activities` says.

    With a `schedule`, call `step` after each step of the program. `on_trace_ready` is given the
    profile at the end of each cycle, and the next starts afresh unless `acc_events` is set.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
    ) -> None:
        if with_stack or with_flops or with_modules:
            warnings.warn("profile() records no stacks, FLOP counts or modules", stacklevel=2)
        self.schedule = schedule or (lambda step: ProfilerAction.RECORD)
        self.on_trace_ready, self.acc_events = on_trace_ready, acc_events
        self.step_num = 0
        self._recorder = _Recorder(record_shapes, profile_memory)
        self._watch = ExitStack()
        self._is_running = self._is_recording = False

    def start(self) -> None:
        if self._is_running:
            raise RuntimeError("this profile has already been started")
        self._is_running = True
        self._follow_schedule()

    def step(self) -> None:
        """Signals that the next step of the program begins."""
        if self.schedule(self.step_num) is ProfilerAction.RECORD_AND_SAVE:
            self._end_cycle()
        self.step_num += 1
        if self._is_running:
            self._follow_schedule()

    def stop(self) -> None:
        self._is_running = False
        self._end_cycle()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _follow_schedule(self) -> None:
        action = self.schedule(self.step_num)
        if action in (ProfilerAction.NONE, ProfilerAction.WARMUP):
            self._end_cycle()
        elif not self._is_recording:
            self._watch.close()
            if not self.acc_events:
                self._recorder.events = EventList()
            self._watch.enter_context(self._recorder)
            self._is_recording = True

    def _end_cycle(self) -> None:
        self._watch.close()
        was_recording, self._is_recording = self._is_recording, False
        if was_recording and self.on_trace_ready:
            self.on_trace_ready(self)

    def events(self) -> EventList:
        """Returns every event, in the order in which they began."""
        return self._recorder.events

    def key_averages(self, group_by_input_shape: bool = False) -> EventList:
        return self.events().key_averages(group_by_input_shape)

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """Short for `key_averages().table(...)`."""
        return self.key_averages().table(sort_by, row_limit)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the events as JSON that Perfetto and chrome://tracing read."""
        common = {"ph": "X", "pid": os.getpid(), "tid": 0}
        spans = [
            {"name": each.key, "cat": each.backend, "ts": each.start, "dur": each.cpu_time_total}
            | common
            for each in self.events()
        ]
        Path(path).write_text(json.dumps({"traceEvents": spans}), encoding="utf-8")
