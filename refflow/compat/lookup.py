"""Finds the names that PyTorch has in a module and refflow does not.

PyTorch offers most objects in several modules. If refflow has the object in any of the usual ones,
that object is the answer. Otherwise the answer is a placeholder.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from refflow.compat import absent, catalog, probes
from refflow.compat.supplied import supplied_names

_MISSING = object()
_lazy_attributes: dict[str, Callable[[str], Any]] = {}


def extend(module: ModuleType, torch_name: str) -> None:
    """Gives a module the rest of the names that PyTorch's module `torch_name` has."""
    previous = vars(module).get("__getattr__")
    if previous and previous.__module__ != __name__:  # A module can have several names.
        _lazy_attributes[torch_name] = previous

    def find(name: str) -> Any:
        if previous:
            with suppress(AttributeError):
                return previous(name)
        return _attribute(module, torch_name, name)

    vars(module)["__getattr__"] = find
    vars(module).setdefault("__path__", [])  # PyTorch's may be a package where refflow's is not.


def _attribute(module: ModuleType, torch_name: str, name: str) -> Any:
    members, path = catalog.members(torch_name), f"{torch_name}.{name}"
    if name == "__all__" and "__file__" not in vars(module):
        return [each for each in members if not each.startswith("_")]
    entry = members.get(name, {"module": path} if path in catalog.modules() else None)
    if entry is None:
        raise AttributeError(f"module {torch_name!r} has no attribute {name!r}")
    if isinstance(entry, dict) and "value" in entry:
        return entry["value"]
    if isinstance(entry, dict):
        if is_implemented(entry["module"]) or not probes.is_attribute_probe(probes.caller()):
            with suppress(ImportError):
                return import_module(entry["module"])
        raise AttributeError(f"refflow lacks {path}")
    home = catalog.home(torch_name, name)
    if (found := _implementation(home)) is not _MISSING:
        return vars(module).setdefault(name, found)
    if probes.is_attribute_probe(probes.caller()):
        raise AttributeError(f"refflow lacks {path}")
    kind = catalog.members(home[0]).get(home[1])
    shortest = [*_exports(home)][-1] if catalog.is_pytorchs(home[0]) else home[0]
    return absent.placeholder(f"{shortest}.{home[1]}", kind if isinstance(kind, str) else "object")


def _exports(home: catalog.Home) -> Iterator[str]:
    """Yields the module that defines an object, and then the enclosing packages that export it."""
    module, name = home
    yield module
    while module := module.rpartition(".")[0]:
        if catalog.members(module).get(name) == list(home):
            yield module


def _implementation(home: catalog.Home) -> Any:
    if not catalog.is_pytorchs(home[0]):  # PyTorch's module imports it from another package.
        try:
            return getattr(import_module(home[0]), home[1])
        except (ImportError, AttributeError):
            return _MISSING
    for module in _exports(home):
        if module in sys.modules:
            found = vars(sys.modules[module]).get(home[1], _MISSING)
            if found is not _MISSING and not isinstance(found, ModuleType):
                return found
        if module in _lazy_attributes:
            with suppress(AttributeError):
                return _lazy_attributes[module](home[1])
    return _supplied_by_home().get(home, _MISSING)


@cache
def _supplied_by_home() -> dict[catalog.Home, Any]:
    return {catalog.home(*path): value for path, value in supplied_names().items()}


@cache
def is_implemented(module: str) -> bool:
    """Whether refflow has anything that PyTorch defines in a module or in its submodules."""
    if not catalog.is_pytorchs(module) or own_module(module):
        return True
    inside = [each for each in catalog.modules() if f"{each}.".startswith(f"{module}.")]
    return any(holder in inside for holder, _ in supplied_names()) or any(
        _implementation((each, name)) is not _MISSING
        for each in inside
        for name, entry in catalog.members(each).items()
        if entry in ("class", "function")
    )


# These modules of PyTorch are implemented under another name, and are loaded only on demand.
_RENAMED = {
    "torch.distributed.launch": "refflow.compat.torchrun",
    "torch.distributed.run": "refflow.compat.torchrun",
}


def own_module(torch_name: str) -> str | None:
    """Returns the name of refflow's module for one of PyTorch's, if there is one."""
    if not torch_name.startswith("torch"):
        return None
    name = _RENAMED.get(torch_name, "refflow" + torch_name.removeprefix("torch"))
    try:
        return name if name in sys.modules or find_spec(name) else None
    except ModuleNotFoundError:  # Its parent does not exist.
        return None
