"""Text for users: warnings, advice on missing packages, and the name of this package."""

from __future__ import annotations

import sys
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning from the innermost caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("refflow."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def remedy(extra: str) -> str:
    """It names the clone, since a package called refflow on an index is not this one."""
    return f'run `pip install ".[{extra}]"` in a clone of refflow'


package = "refflow"  # `compat` makes it "torch", since libraries parse these texts
