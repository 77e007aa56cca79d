"""PyTorch's older profiler interface. It is defined beside `refflow.profiler`, and loads on use."""

from refflow.core.lazy_imports import defined_later

__getattr__ = defined_later(
    __name__,
    profile="profiler.legacy",
    record_function="profiler.recording",
    EventList="profiler.events",
)
