"""Where the time goes: in which primitives, and on which backend."""

from refflow.profiler.events import Event, EventList
from refflow.profiler.recording import (
    ProfilerAction,
    ProfilerActivity,
    profile,
    record_function,
    schedule,
)

__all__ = [
    "Event",
    "EventList",
    "ProfilerAction",
    "ProfilerActivity",
    "profile",
    "record_function",
    "schedule",
]
