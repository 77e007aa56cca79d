"""The events of a profile, and the table that shows them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

# These are PyTorch's keys. GPU kernels are waited for, so their time counts as CPU time.
_SORT_KEYS = {"count": "count"} | {
    f"{own}{where}_{what}": attribute
    for where in ("cpu", "cuda", "device")
    for own, what, attribute in [
        ("", "time", "cpu_time"),
        ("", "time_total", "cpu_time_total"),
        ("self_", "time_total", "self_cpu_time_total"),
        ("", "memory_usage", "cpu_memory_usage"),
        ("self_", "memory_usage", "cpu_memory_usage"),
    ]
}


@dataclass
class Event:
    """One or more runs of a primitive or a `record_function` block. Times are in microseconds."""

    key: str
    backend: str = ""  # The backend that computed it. A block has none.
    is_fallback: bool = False  # Whether the chosen backend had no kernel for it.
    start: float = 0.0
    count: int = 1
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0  # This excludes the events nested inside it.
    cpu_memory_usage: int = 0  # The bytes of its results, with `profile_memory`.
    input_shapes: list[list[int]] = field(default_factory=list)  # Recorded with `record_shapes`.

    @property
    def name(self) -> str:
        return self.key

    @property
    def cpu_time(self) -> float:
        """The average time of one run."""
        return self.cpu_time_total / self.count


class EventList(list[Event]):
    def key_averages(self, group_by_input_shape: bool = False) -> EventList:
        """Merges the events into one for each primitive and backend."""
        merged: dict[Any, Event] = {}
        for event in self:
            shapes = event.input_shapes if group_by_input_shape else []
            key = event.key, event.backend, event.is_fallback, repr(shapes)
            if (total := merged.get(key)) is None:
                merged[key] = replace(event, input_shapes=shapes)
                continue
            total.count += event.count
            total.cpu_time_total += event.cpu_time_total
            total.self_cpu_time_total += event.self_cpu_time_total
            total.cpu_memory_usage += event.cpu_memory_usage
        return EventList(merged.values())

    @property
    def self_cpu_time_total(self) -> float:
        return sum(event.self_cpu_time_total for event in self)

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """Formats the events as a table, largest first. A negative `row_limit` shows every row."""
        if sort_by is not None and sort_by not in _SORT_KEYS:
            raise ValueError(f"cannot sort by {sort_by!r}; expected one of {', '.join(_SORT_KEYS)}")
        attribute = _SORT_KEYS[sort_by or "self_cpu_time_total"]
        events = sorted(self, key=lambda event: -getattr(event, attribute))
        shown = events if row_limit < 0 else events[:row_limit]
        total = self.self_cpu_time_total
        columns = {
            "Name": [each.key for each in shown],
            "Backend": [each.backend + " (fallback)" * each.is_fallback for each in shown],
            "Calls": [str(each.count) for each in shown],
            "Self": [_duration(each.self_cpu_time_total) for each in shown],
            "Self %": [f"{each.self_cpu_time_total / (total or 1):.1%}" for each in shown],
            "Total": [_duration(each.cpu_time_total) for each in shown],
            "Per call": [_duration(each.cpu_time) for each in shown],
        }
        if any(each.cpu_memory_usage for each in shown):
            columns["Bytes"] = [f"{each.cpu_memory_usage:,}" for each in shown]
        if any(each.input_shapes for each in shown):
            columns["Input shapes"] = [str(each.input_shapes or "") for each in shown]
        padded = []
        for title, cells in columns.items():
            pad = str.ljust if title in ("Name", "Backend", "Input shapes") else str.rjust
            width = max(map(len, [title, *cells]))
            padded.append([pad(cell, width) for cell in (title, "-" * width, *cells)])
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        fallen = sum(each.self_cpu_time_total for each in self if each.is_fallback)
        summary = f"{_duration(total)} in all, of which {_duration(fallen)} in fallbacks"
        return "\n".join([*lines, summary])


def _duration(microseconds: float) -> str:
    for unit, size in ("s", 1e6), ("ms", 1e3):
        if microseconds >= size:
            return f"{microseconds / size:.2f} {unit}"
    return f"{microseconds:.1f} us"
