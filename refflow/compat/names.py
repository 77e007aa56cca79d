"""All that `install` adds to refflow's namespaces, each under its path below `torch`."""

from __future__ import annotations

from typing import Any

from refflow.compat import absent, foreach, homes, hub, inert, internals, library


def additions() -> dict[str, Any]:
    parts = absent, foreach, homes, hub, inert, internals, library
    return {path: value for part in parts for path, value in part.names().items()}
