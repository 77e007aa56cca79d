"""Counts and forbids round trips, in which the host computes an op that has no CUDA kernel."""

from __future__ import annotations

from collections import Counter


def round_trips() -> Counter[str]:
    """Returns how often the host has computed each primitive because it had no CUDA kernel."""
    from refflow._cuda.runtime.round_trips import counts

    return counts.copy()


def set_strict(strict: bool) -> None:
    """Makes a round trip through the host an error, in every thread, as `REFFLOW_CUDA_STRICT=1`.

    Random numbers are still drawn on the host.
    """
    from refflow._cuda.runtime import round_trips

    if not isinstance(strict, bool):
        raise TypeError(f"set_strict(): strict must be a bool, not {strict!r}")
    round_trips.strict = strict


def is_strict() -> bool:
    """Whether a round trip through the host is an error."""
    from refflow._cuda.runtime import round_trips

    return round_trips.strict
