"""Builds a module without initialising it."""

from __future__ import annotations

import inspect
from typing import Any

from refflow.nn.modules.module import Module


def skip_init(module_cls: type[Module], *args: Any, **kwargs: Any) -> Module:
    """Returns a module with uninitialised values. Its class must take a `device` argument."""
    if (
        not issubclass(module_cls, Module)
        or "device" not in inspect.signature(module_cls).parameters
    ):
        raise RuntimeError(
            f"skip_init(): {module_cls.__name__} is not a Module with a device argument"
        )
    device = kwargs.pop("device", "cpu")
    return module_cls(*args, device="meta", **kwargs).to_empty(device=device)
