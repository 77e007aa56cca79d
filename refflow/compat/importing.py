"""The import hook. Each `torch.x` is the very module `refflow.x`, so that no class exists twice."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import CodeType, ModuleType
from typing import Any

import refflow
from refflow.compat import catalog, identity, lookup, probes
from refflow.compat.children import environment
from refflow.compat.supplied import operators, supplied_names

# `import refflow` leaves these out. They are loaded here so that they get PyTorch's other names.
_LAZY_NAMESPACES = "distributed", "distributions", "func", "graph", "onnx", "profiler"


def is_installed() -> bool:
    """Whether `torch` is refflow in this process."""
    return sys.modules.get("torch") is refflow


def install() -> None:
    """Makes `import torch` give refflow, in this process and in the Python processes it starts.

    Call it before importing any library that uses torch. It writes no file, and cannot be undone.
    """
    alias_torch()
    os.environ.update(environment())


def alias_torch() -> None:
    """Makes `import torch` give refflow in this process only."""
    if is_installed():
        return
    if sys.modules.get("torch") is not None:
        raise RuntimeError(
            "install(): PyTorch has been imported already, and its tensors cannot be mixed with "
            "refflow's. Call install() first; in a notebook, restart the kernel."
        )
    for name in _LAZY_NAMESPACES:
        import_module(f"refflow.{name}")
    names = supplied_names()
    _alias_loaded_modules()
    for (module, name), value in names.items():
        vars(_load(module)).setdefault(name, value)
    vars(refflow.ops)["__getattr__"] = operators.namespace
    # Importing a module sets it on its parent, where it would replace a function of the same name.
    for module in catalog.hidden_modules():
        if module not in sys.modules:
            sys.modules[module] = _empty_module(module)
    identity.adopt()
    sys.meta_path.insert(0, _Finder())


def _alias_loaded_modules() -> None:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "refflow":
            _alias(module, "torch" + name.removeprefix("refflow"))


def _alias(module: ModuleType, torch_name: str) -> None:
    if sys.modules.get(torch_name) is not module:
        sys.modules[torch_name] = module
        if torch_name in catalog.modules():
            lookup.extend(module, torch_name)


def _empty_module(name: str) -> ModuleType:
    module = module_from_spec(ModuleSpec(name, None, is_package=True))
    lookup.extend(module, name)
    return module


def _load(name: str) -> ModuleType:
    """Returns the module that holds some supplied names, and creates it if refflow has none."""
    if name not in sys.modules:
        sys.modules[name] = _empty_module(name)
        if "." in name:
            parent, _, last = name.rpartition(".")
            vars(_load(parent)).setdefault(last, sys.modules[name])
    return sys.modules[name]


class _Finder(MetaPathFinder, Loader):
    """Finds refflow's modules that are not loaded yet, and PyTorch's modules that refflow lacks."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not catalog.is_pytorchs(name):
            return None
        if lookup.own_module(name):
            return ModuleSpec(name, self)
        if name not in catalog.modules() or (_is_probe(name) and not lookup.is_implemented(name)):
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        if own := lookup.own_module(module.__name__):
            _alias(import_module(own), module.__name__)
            _alias_loaded_modules()
        else:
            lookup.extend(module, module.__name__)

    def get_code(self, name: str) -> CodeType:
        """Lets `python -m torch.distributed.run` find the code to run."""
        spec: Any = find_spec(lookup.own_module(name) or name)
        code: CodeType = spec.loader.get_code(spec.name)
        return code

    def find_distributions(self, context: Any = None) -> Any:
        return identity.distributions(context)


def _is_probe(module: str) -> bool:
    """Whether a module is sought by `importlib.util.find_spec`, or imported with a fallback.

    In `from module import name` it is the name that is probed, and it may be defined elsewhere.
    """
    if sys._getframe(3).f_code is find_spec.__code__:
        return True
    frame = probes.caller()
    return probes.is_import_probe(frame) and not probes.imports_members(frame, module)
