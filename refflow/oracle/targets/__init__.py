"""The implementations that the oracle can judge, and how one is found by name."""

from __future__ import annotations

from refflow.core import backend as backends
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.targets.backend import KernelTarget
from refflow.oracle.targets.module import ModuleTarget
from refflow.oracle.targets.numpy import NumpyTarget
from refflow.oracle.targets.target import Target

__all__ = ["Target", "load"]


def load(name: str) -> Target:
    if name in backends.NAMES:
        try:
            return KernelTarget(backends.load(name))
        except backends.BackendUnavailableError as error:
            raise CannotCheckError(str(error)) from None
    return NumpyTarget() if name == "numpy" else ModuleTarget(name)
