"""SciPy, imported when a body first uses it: it would double the time of `import refflow`."""

from __future__ import annotations

import importlib
from typing import Any


class _Deferred:
    def __getattr__(self, submodule: str) -> Any:
        return importlib.import_module(f"scipy.{submodule}")


scipy = _Deferred()
