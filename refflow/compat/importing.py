"""The import hook: each `torch.x` is the very module `refflow.x`, so no class exists twice."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

import refflow
from refflow.compat.children import environment
from refflow.core import messages


def is_installed() -> bool:
    """Whether `torch` is refflow in this process."""
    return sys.modules.get("torch") is refflow


def install() -> None:
    """From now on `import torch` gives refflow, here and in the Python processes started from here.

    Call it before importing any library that uses torch. It writes no file, and cannot be undone.
    """
    from refflow.compat import identity
    from refflow.compat.names import additions

    if is_installed():
        return
    if sys.modules.get("torch") is not None:
        raise RuntimeError(
            "install(): PyTorch has been imported already, and its tensors cannot be mixed with "
            "refflow's. Call install() first; in a notebook, restart the kernel."
        )
    for path, value in additions().items():
        module, _, name = f"torch.{path}".rpartition(".")
        if not hasattr(holder := _module(module), name):  # what refflow has comes first
            setattr(holder, name, value)
    refflow.__version__, messages.package = identity.VERSION, "torch"
    _alias_all()
    sys.meta_path.insert(0, _Finder())
    os.environ.update(environment())


def _own_name(name: str) -> str:
    return "refflow" + name.removeprefix("torch")


def _exists(own: str) -> bool:
    try:
        return own in sys.modules or find_spec(own) is not None
    except ModuleNotFoundError:  # its parent does not exist, or is no package
        return False


def _module(name: str) -> ModuleType:
    """refflow's module for one of torch's, or else an empty one."""
    if _exists(_own_name(name)):
        return import_module(_own_name(name))
    if name not in sys.modules:
        made = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(made)["__getattr__"] = lambda attribute: _refuse(f"{name}.{attribute}")
        parent, _, last = name.rpartition(".")
        if not hasattr(holder := _module(parent), last):
            setattr(holder, last, made)
    return sys.modules[name]


def _refuse(name: str) -> None:
    raise AttributeError(f"refflow lacks {name}")


def _alias_all() -> None:
    """Importing a module sets it on its parent, which would hide a function of the same name."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "refflow":
            sys.modules["torch" + name.removeprefix("refflow")] = module


class _Finder(MetaPathFinder, Loader):
    """Finds the modules that refflow had not yet loaded when it was installed."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == "torch" and _exists(_own_name(name))
        return ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        import_module(_own_name(module.__name__))
        _alias_all()

    def find_distributions(self, context: Any = None) -> Any:
        from refflow.compat import identity

        return identity.distributions(context)
