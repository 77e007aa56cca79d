"""Warnings about a user's mistake, which point to the user's own line."""

from __future__ import annotations

import sys
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning from the innermost caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("refflow."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
