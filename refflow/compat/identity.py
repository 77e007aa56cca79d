"""Which PyTorch refflow says that it is, to the libraries that ask."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import refflow


def _release(version: Any) -> tuple[int, ...]:
    """The leading numbers of "2.13.0+cpu" or of (2, 13), without zeros at the end."""
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    leading = re.match(r"\d+(\.\d+)*", text)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", leading[0]).split("."))) if leading else ()


def _by_release(compare: Callable[[Any, Any], bool]) -> Any:
    return lambda self, other: compare(_release(self), _release(other))


class TorchVersion(str):
    """A string that is ordered as a version: "2.13" comes after "2.9", and after (2, 9)."""

    __slots__ = ()
    __lt__, __le__ = _by_release(operator.lt), _by_release(operator.le)
    __gt__, __ge__ = _by_release(operator.gt), _by_release(operator.ge)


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
