"""The oracle's versioned JSON files, which people edit and version control rewrites."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from refflow.oracle.outcome import CannotCheckError
from refflow.serialization.destination import writing


def read(path: Path, kind: str, version: int) -> dict[str, Any]:
    """A document of this kind, in this version or an earlier one. A byte order mark may lead."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise CannotCheckError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise CannotCheckError(f"cannot read {path}: it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != kind:
        raise CannotCheckError(f'cannot read {path}: its "format" is not "{kind}"')
    found = document.get("version")
    if type(found) is not int or not 1 <= found <= version:
        raise CannotCheckError(
            f"cannot read {path}: it has version {found!r}, and this refflow reads up to {version}"
        )
    return document


def text(kind: str, version: int, fields: dict[str, Any], name: str, items: list[Any]) -> str:
    """A document that ends in a list with one item to a line, which suits `diff` and `grep`."""
    head = json.dumps({"format": kind, "version": version, **fields}).removesuffix("}")
    lines = ",\n".join(json.dumps(item, allow_nan=False) for item in items)
    return f'{head}, "{name}": [\n{lines}\n]}}\n'


def write(path: Path, content: str) -> None:
    """A file that is there stays whole until the new one is."""
    try:
        with writing(path) as file:
            file.write(content.encode(errors="backslashreplace"))
    except OSError as error:
        raise CannotCheckError(f"cannot write {path}: {error.strerror}") from None
