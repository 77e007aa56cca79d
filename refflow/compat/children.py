"""Carries the import hook into the Python processes that this one starts."""

from __future__ import annotations

import os
from pathlib import Path

_STARTUP = str(Path(__file__).with_name("startup"))


def environment() -> dict[str, str]:
    """Returns the variables with which `import torch` gives refflow in a new Python process."""
    paths = os.environ.get("PYTHONPATH")
    others = [path for path in paths.split(os.pathsep) if path != _STARTUP] if paths else []
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others])}
