"""NVIDIA's Python packages, which are optional and are imported only when they are needed."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from refflow.core import messages
from refflow.core.dispatch.backend import BackendUnavailableError


def unavailable(cause: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"the 'cuda' backend cannot run: {cause}")


def missing_package(name: str) -> BackendUnavailableError:
    return unavailable(f"{name} is not installed; {messages.remedy('cuda')}")


@cache
def binding(name: str) -> Any:
    """Imports `cuda.bindings.driver` or `cuda.bindings.nvrtc`."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise missing_package("cuda-bindings") from error
