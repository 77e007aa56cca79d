"""The name and the version under which refflow appears to libraries that ask about PyTorch."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

import refflow
from refflow.core import messages
from refflow.core.dispatch import op
from refflow.torch_version import TorchVersion

RELEASE = "2.13.0"
VERSION = TorchVersion(f"{RELEASE}+refflow.{refflow.version.__version__}")


def adopt() -> None:
    """Takes PyTorch's name. Libraries choose a backend by the module of a tensor's class."""
    refflow.__name__ = refflow.Tensor.__module__ = messages.package = "torch"
    for name in "Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter":
        getattr(refflow.nn.parameter, name).__module__ = "torch.nn.parameter"
    refflow.__version__ = VERSION
    _separate_methods()


def _separate_methods() -> None:
    """Makes `Tensor.add` another object than `torch.add`. A `__torch_function__` may test which."""
    for name, function in op.namespace("").items():
        if vars(refflow.Tensor).get(name) is function:
            method = op.copy_of(function)
            method.__module__, method.__qualname__ = "torch", f"Tensor.{name}"
            setattr(refflow.Tensor, name, method)


class _Distribution(metadata.Distribution):
    """A distribution that exists only in this process's memory, so pip never sees it."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: torch\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(refflow.__file__).parent.parent / path


def distributions(context: Any) -> list[metadata.Distribution]:
    """Answers a query of `importlib.metadata`, ahead of any PyTorch that is installed."""
    return [_Distribution()] if getattr(context, "name", None) == "torch" else []
