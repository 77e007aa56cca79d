"""Switches that PyTorch scripts set, and that can only make refflow's results the same or better.

refflow's CPU kernels always give the same bits for the same input, and never compute float32 in
less than float32. So these are only kept and read back.
"""

from __future__ import annotations

_DEBUG_MODES = ("default", "warn", "error")
_PRECISIONS = ("highest", "high", "medium")

_deterministic = _warn_only = False
_precision = "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Asks that the same input give the same bits. On the CPU it always does."""
    global _deterministic, _warn_only
    if not isinstance(mode, bool):
        raise TypeError(f"use_deterministic_algorithms(): mode must be a bool, not {mode!r}")
    _deterministic, _warn_only = mode, warn_only


def are_deterministic_algorithms_enabled() -> bool:
    return _deterministic


def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return _warn_only


def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    """`use_deterministic_algorithms` as 0 or "default", 1 or "warn", and 2 or "error"."""
    level = _DEBUG_MODES.index(debug_mode) if debug_mode in _DEBUG_MODES else debug_mode
    if level not in range(len(_DEBUG_MODES)):
        raise RuntimeError(
            f"debug_mode must be 0 to 2 or one of {_DEBUG_MODES}, not {debug_mode!r}"
        )
    use_deterministic_algorithms(level != 0, warn_only=level == 1)


def get_deterministic_debug_mode() -> int:
    return 0 if not _deterministic else 1 if _warn_only else 2


def set_float32_matmul_precision(precision: str) -> None:
    """Allows float32 products fewer bits. refflow does not take the offer."""
    global _precision
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {_PRECISIONS}, not {precision!r}")
    _precision = precision


def get_float32_matmul_precision() -> str:
    return _precision
