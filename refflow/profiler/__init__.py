"""Tools that show which primitives run, where the time goes, and what autograd has recorded."""

from refflow.profiler.drawing import draw
from refflow.profiler.events import Event, EventList
from refflow.profiler.recording import (
    ProfilerAction,
    ProfilerActivity,
    profile,
    record_function,
    schedule,
)
from refflow.profiler.tracing import trace

__all__ = [
    "Event",
    "EventList",
    "ProfilerAction",
    "ProfilerActivity",
    "draw",
    "profile",
    "record_function",
    "schedule",
    "trace",
]
