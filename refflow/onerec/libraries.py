"""Imports the optional packages that OneRec needs when a file is first used."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

from refflow.core import messages


@cache
def require_package(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"OneRec needs {name}; {messages.remedy('distributed')}") from error
