"""The implementations that the oracle can judge, and how one is found by name."""

from __future__ import annotations

import importlib
import runpy
from pathlib import Path

from refflow.core.dispatch import backend as backends
from refflow.oracle.outcome import CannotCheckError, Raised
from refflow.oracle.reports import documents
from refflow.oracle.targets.adapted import AdaptedTarget
from refflow.oracle.targets.adapter import Adapter
from refflow.oracle.targets.backend import KernelTarget
from refflow.oracle.targets.inductor import InductorTarget
from refflow.oracle.targets.module import ModuleTarget
from refflow.oracle.targets.target import Target

__all__ = ["ADAPTED", "Target", "adapter_of", "load"]

ADAPTED = ("paddle", "jax", "mlx", "tinygrad", "numpy", "tensorflow", "onnxruntime")
"""Each of these targets has a module here that defines `adapter`, as a user's adapter file does."""

_LARGEST_ADAPTER = 16 * documents.MIB


def load(name: str, device: str | None = None) -> Target:
    if name in backends.NAMES:
        if device not in (None, "cpu"):
            raise CannotCheckError(f"{name} is a backend for cpu tensors, and takes no device")
        try:
            return KernelTarget(backends.load(name))
        except backends.BackendUnavailableError as error:
            raise CannotCheckError(str(error)) from None
    if name == "inductor":
        return InductorTarget(device)
    adapter = adapter_of(name)
    return AdaptedTarget(name, adapter, device) if adapter else ModuleTarget(name, device)


def adapter_of(name: str) -> Adapter | None:
    """Returns a target's adapter without importing its framework, or None if it needs none."""
    if name in ADAPTED:
        found = vars(importlib.import_module(f"{__name__}.{name}"))
    elif not name.endswith(".py"):
        return None
    elif not Path(name).is_file():
        raise CannotCheckError(f"there is no adapter file {name}")
    else:
        documents.require_small(Path(name), _LARGEST_ADAPTER)
        try:
            found = runpy.run_path(name)
        except (Exception, SystemExit) as error:
            raise CannotCheckError(f"cannot load {name}: {Raised.of(error)}") from None
    if not isinstance(adapter := found.get("adapter"), Adapter):
        raise CannotCheckError(
            f"{name} must define `adapter`, a refflow.oracle.Adapter; for a module with "
            "PyTorch's API, give its name and not its path"
        )
    return adapter
