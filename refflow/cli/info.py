"""The `refflow info` command."""

from __future__ import annotations

import importlib
import os
import platform

import numpy as np

import refflow
from refflow import _compiled
from refflow.core import threads
from refflow.core.dispatch import backend
from refflow.oracle.cases import public_ops


def info() -> None:
    """Show the versions in use, and which backends can run here."""
    rows = {
        "refflow": refflow.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "NumPy": np.__version__,
        "dispatch": "compiled" if _compiled.is_in_use() else "plain Python",
        "ops": str(len(public_ops())),
        "threads": str(threads.get_num_threads()),
    }
    rows |= {f"{name} backend": _state(name) for name in backend.NAMES}
    rows |= _libraries() if rows["cuda backend"].startswith("available") else {}
    if chosen := os.environ.get("REFFLOW_BACKEND"):
        rows["REFFLOW_BACKEND"] = chosen
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:{width}}  {value}")


def _libraries() -> dict[str, str]:
    from refflow._cuda import libraries
    from refflow.distributed import nccl

    return {each.title: each.describe() for each in (*libraries(), nccl.library)}


def _state(name: str) -> str:
    try:
        loaded = backend.load(name)
    except backend.BackendUnavailableError as error:
        return "unavailable: " + str(error).removeprefix(f"the {name!r} backend cannot run: ")
    state = "available"
    if loaded.kernels:
        state += f", with kernels for {len(loaded.kernels)} primitives"
    if name == "fast":
        state += (
            f"; instruction set {importlib.import_module('refflow._fast.runtime.native').isa()}"
        )
    return state
