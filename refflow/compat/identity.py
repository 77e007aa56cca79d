"""Which PyTorch refflow says that it is, to the libraries that ask."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

import refflow
from refflow.torch_version import TorchVersion

VERSION = TorchVersion(f"2.13.0+refflow.{refflow.version.__version__}")


class _Distribution(metadata.Distribution):
    """It exists only in this process's memory, so pip never sees it."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: torch\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(refflow.__file__).parent.parent / path


def distributions(context: Any) -> list[metadata.Distribution]:
    """The answer to `importlib.metadata`, which comes before that of an installed torch."""
    return [_Distribution()] if getattr(context, "name", None) == "torch" else []
