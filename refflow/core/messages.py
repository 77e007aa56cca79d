"""Text for users: warnings, advice on missing packages, and the name of this package."""

from __future__ import annotations

import sys
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning that points at the innermost caller outside refflow."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("refflow."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def remedy(extra: str) -> str:
    """Returns advice on how to install an optional extra.

    The advice is to install from a clone, because "refflow" on PyPI is not this project.
    """
    return f'run `pip install ".[{extra}]"` in a clone of refflow'


# `compat` sets this to "torch", because libraries parse the reprs that contain it.
package = "refflow"
