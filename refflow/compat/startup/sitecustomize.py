"""Python runs this as it starts. It installs the import hook when torch is first imported.

Until then it loads nothing, so a process that has no use for torch does not pay for refflow.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec

TYPE_CHECKING = False  # `typing` is slow to import.
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _execute(spec: ModuleSpec | None) -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _identity() -> Any:
    if "refflow" not in sys.modules and not find_spec("refflow"):  # It runs from a bare checkout.
        _execute(PathFinder.find_spec("refflow", [os.path.join(_HERE, *[os.pardir] * 3)]))
    return import_module("refflow.compat.identity")


class _LazyFinder:
    """Stands in for the real finder. Asking whether torch exists does not load refflow."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name in ("torch", "functorch") else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        del sys.modules[module.__name__]
        _identity()
        import_module("refflow.compat").install()

    def find_distributions(self, context: Any = None) -> Any:
        is_torch = getattr(context, "name", None) == "torch"
        return _identity().distributions(context) if is_torch else ()


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _LazyFinder())
    # The environment's own `sitecustomize`, which this one hides, must still run.
    _execute(PathFinder.find_spec(__name__, [p for p in sys.path if os.path.abspath(p) != _HERE]))
