"""Whether an export is running. It is kept here so that asking does not load the exporter."""

from contextvars import ContextVar

exporting = ContextVar("exporting", default=False)


def is_in_onnx_export() -> bool:
    """Whether this thread is running a model in order to export it."""
    return exporting.get()
