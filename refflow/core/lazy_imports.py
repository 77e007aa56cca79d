"""Lazy imports, which keep `import refflow` fast."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from importlib import import_module
from typing import Any


def defined_later(module: str, **homes: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` for `module` that imports names when they are accessed.

    `homes` maps each name to the module that defines it, as a path relative to `refflow`.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(f"refflow.{homes[name]}"), name)

    return find


class _Deferred:
    def __getattr__(self, submodule: str) -> Any:
        return importlib.import_module(f"scipy.{submodule}")


scipy = _Deferred()
