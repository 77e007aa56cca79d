"""Anomaly detection, which traces an error in the backward pass to its line in the forward pass."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

from refflow.core.autograd.nodes import Node, tracing_origins
from refflow.core.tensor import Tensor

_PACKAGE = str(Path(__file__).parents[1])
_checks_nan = True


def is_anomaly_enabled() -> bool:
    return bool(tracing_origins)


def is_anomaly_check_nan_enabled() -> bool:
    return _checks_nan


def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
    global _checks_nan
    tracing_origins[:], _checks_nan = [None] * bool(enabled), check_nan


class set_detect_anomaly:
    """Turns anomaly detection on or off for the process. In a `with` block the change
    is temporary.
    """

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._outer = is_anomaly_enabled(), _checks_nan
        set_anomaly_enabled(mode, check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        set_anomaly_enabled(*self._outer)


class detect_anomaly:
    """Inside the block, each op records its stack trace, and a NaN in a gradient is an error.

    Errors from the backward pass then show the line of the forward pass that caused them. This is
    slow.
    """

    def __init__(self, check_nan: bool = True) -> None:
        self.check_nan = check_nan

    def __enter__(self) -> None:
        self._mode = set_detect_anomaly(True, self.check_nan)

    def __exit__(self, *error: object) -> None:
        self._mode.__exit__()


def checked_backward(
    node: Node, grads: list[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Runs `node.backward`, checks for NaN, and adds the forward trace to any error."""
    try:
        found = node.backward(grads, needed)
    except Exception as error:
        error.add_note(_report(node))
        raise
    for position, grad in enumerate(found if _checks_nan else ()):
        if grad is not None and not grad.is_meta and grad.isnan().any():
            warnings.warn(report := _report(node), stacklevel=2)
            raise RuntimeError(
                f"{node.name()} returned nan values as the gradient of input {position}. {report}"
            )
    return found


def _report(node: Node) -> str:
    origin = node.hooks.origin if node.hooks else None
    if origin is None:
        return f"{node.name()} was recorded before anomaly detection began, so its line is unknown."
    callers = [frame for frame in reversed(origin) if not frame.filename.startswith(_PACKAGE)]
    lines = "".join(traceback.format_list(callers))
    return f"The forward call of {node.name()} was (most recent call last):\n{lines}"
