"""Reads and writes the oracle's versioned JSON files, which people may edit by hand."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from refflow.oracle.outcome import CannotCheckError
from refflow.serialization.destination import writing

MIB = 1 << 20
DEEPEST = 32  # The deepest nesting of lists and objects that is accepted.


def require_at_most(limit: int, size: int, path: Path, verb: str = "read") -> None:
    if size > limit:
        raise CannotCheckError(f"cannot {verb} {path}: it is larger than {limit // MIB:,} MiB")


def require_small(path: Path, limit: int) -> None:
    """Refuses a file of more than `limit` bytes, without reading it."""
    try:
        require_at_most(limit, path.stat().st_size, path)
    except OSError as error:
        raise CannotCheckError(f"cannot read {path}: {error.strerror}") from None


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(DEEPEST):
        inside = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
    return bool(level)


def _parsed(path: Path, limit: int) -> Any:
    require_small(path, limit)
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)  # A pipe or a device does not tell its size.
        require_at_most(limit, len(content), path)
        document = json.loads(content)
        if not (isinstance(document, dict | list) and _is_too_deep(document)):
            return document
    except OSError as error:
        raise CannotCheckError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CannotCheckError(f"cannot read {path}: it is not JSON ({error})") from None
    except RecursionError:
        pass
    raise CannotCheckError(f"cannot read {path}: it is nested more than {DEEPEST} deep")


def read(path: Path, kind: str, version: int, limit: int) -> dict[str, Any]:
    """Reads a document of this kind and at most `limit` bytes, in this or an earlier version.

    The file may start with a byte order mark.
    """
    document = _parsed(path, limit)
    if not isinstance(document, dict) or document.get("format") != kind:
        raise CannotCheckError(f'cannot read {path}: its "format" is not "{kind}"')
    found = document.get("version")
    if type(found) is not int or not 1 <= found <= version:
        raise CannotCheckError(
            f"cannot read {path}: it has version {found!r:.40}, and this refflow reads up to "
            f"{version}"
        )
    return document


def text(kind: str, version: int, fields: dict[str, Any], name: str, items: list[Any]) -> str:
    """Formats a document with one item of its last list on each line, for `diff` and `grep`."""
    head = json.dumps({"format": kind, "version": version, **fields}).removesuffix("}")
    lines = ",\n".join(json.dumps(item, allow_nan=False) for item in items)
    return f'{head}, "{name}": [\n{lines}\n]}}\n'


def write(path: Path, content: str, limit: int | None = None) -> None:
    """Replaces a file atomically. It refuses to write more than the reader's `limit`."""
    encoded = content.encode(errors="backslashreplace")
    if limit is not None:
        require_at_most(limit, len(encoded), path, "write")
    try:
        with writing(path) as file:
            file.write(encoded)
    except OSError as error:
        raise CannotCheckError(f"cannot write {path}: {error.strerror}") from None
