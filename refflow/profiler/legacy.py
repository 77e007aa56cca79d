"""`autograd.profiler.profile`, which is `profiler.profile` with older arguments."""

from __future__ import annotations

from refflow.profiler import recording
from refflow.profiler.events import EventList


class profile(recording.profile):
    """Times each primitive that this thread runs, unless `enabled` is False."""

    def __init__(
        self,
        enabled: bool = True,
        *,
        use_cuda: bool = False,
        use_device: str | None = None,
        use_cpu: bool = True,
        use_kineto: bool = False,
        **options: bool,
    ) -> None:
        action = recording.ProfilerAction.RECORD if enabled else recording.ProfilerAction.NONE
        super().__init__(schedule=lambda step: action, **options)  # type: ignore[arg-type]
        self.enabled = enabled

    @property
    def function_events(self) -> EventList:
        return self.events()

    @property
    def self_cpu_time_total(self) -> float:
        return sum(event.self_cpu_time_total for event in self.events())

    def __str__(self) -> str:
        return self.table()
