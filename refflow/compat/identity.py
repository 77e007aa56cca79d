"""The name and the version under which refflow appears to libraries that ask about PyTorch."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

import refflow
from refflow.core import messages
from refflow.torch_version import TorchVersion

RELEASE = "2.13.0"
VERSION = TorchVersion(f"{RELEASE}+refflow.{refflow.version.__version__}")


def adopt() -> None:
    """Takes PyTorch's name. Libraries choose a backend by the module of a tensor's class."""
    refflow.__name__ = refflow.Tensor.__module__ = messages.package = "torch"
    refflow.__version__ = VERSION


class _Distribution(metadata.Distribution):
    """A distribution that exists only in this process's memory, so pip never sees it."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: torch\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(refflow.__file__).parent.parent / path


def distributions(context: Any) -> list[metadata.Distribution]:
    """Answers a query of `importlib.metadata`, ahead of any PyTorch that is installed."""
    return [_Distribution()] if getattr(context, "name", None) == "torch" else []
