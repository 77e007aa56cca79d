"""Computing on the host, whichever backend is chosen."""

from __future__ import annotations

from refflow.core.backend import Backend, BackendUnavailableError, current_backend, load


def host_backend() -> Backend:
    """The current backend if it computes on the CPU, and otherwise the best one that does."""
    if (current := current_backend()).name != "cuda":
        return current
    try:
        return load("fast")
    except BackendUnavailableError:
        return load("reference")
