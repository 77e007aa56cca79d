"""Global switches that ask for reproducible results, or allow less precise ones."""

from __future__ import annotations

from refflow.core import state

_DEBUG_MODES = ("default", "warn", "error")
_PRECISIONS = ("highest", "high", "medium")

_precision = "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Makes the same input always give the same bits. The CPU kernels do so in any case.

    While it is on, `empty` and similar functions fill their result with NaN or the largest integer,
    and GPU kernels that add floats atomically add them in order instead. Every op has a
    deterministic form, so `warn_only` never has anything to warn about.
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
    """Sets determinism by level: 0 or "default", 1 or "warn", and 2 or "error"."""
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
    """With "high" or "medium", cuBLAS may use TF32 for float32 products. The CPU never does."""
    global _precision
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {_PRECISIONS}, not {precision!r}")
    _precision = precision
    state.process.tf32 = state.process.tf32._replace(matmul=precision != "highest")


def get_float32_matmul_precision() -> str:
    return _precision
