"""The switches by which scripts ask for reproducible results, or allow less exact ones."""

from __future__ import annotations

from refflow.core import state

_DEBUG_MODES = ("default", "warn", "error")
_PRECISIONS = ("highest", "high", "medium")

_precision = "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Makes the same input give the same bits, as the CPU's kernels always do.

    `empty` and its kin then hold NaN, or the largest integer. On a GPU, the host computes in place
    of the kernels that add floats atomically. No op lacks a deterministic form, so `warn_only` has
    nothing to warn of.
    """
    for name, flag in (("mode", mode), ("warn_only", warn_only)):
        if not isinstance(flag, bool):
            raise TypeError(f"use_deterministic_algorithms(): {name} must be a bool, not {flag!r}")
    changed = state.process.determinism._replace(is_enabled=mode, warn_only=warn_only)
    state.process.determinism = changed


def are_deterministic_algorithms_enabled() -> bool:
    return state.process.determinism.is_enabled


def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return state.process.determinism.warn_only


def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    """`use_deterministic_algorithms` as 0 or "default", 1 or "warn", and 2 or "error"."""
    level = _DEBUG_MODES.index(debug_mode) if debug_mode in _DEBUG_MODES else debug_mode
    if level not in range(len(_DEBUG_MODES)):
        raise RuntimeError(
            f"debug_mode must be 0 to 2 or one of {_DEBUG_MODES}, not {debug_mode!r}"
        )
    use_deterministic_algorithms(level != 0, warn_only=level == 1)


def get_deterministic_debug_mode() -> int:
    is_enabled, warn_only, _ = state.process.determinism
    return 0 if not is_enabled else 1 if warn_only else 2


def set_float32_matmul_precision(precision: str) -> None:
    """Allows float32 products fewer bits. refflow always uses all of them."""
    global _precision
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {_PRECISIONS}, not {precision!r}")
    _precision = precision


def get_float32_matmul_precision() -> str:
    return _precision
