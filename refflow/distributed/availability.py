"""Tells which communication libraries are installed."""

from __future__ import annotations

import importlib.util

from refflow.distributed.groups import Backend, is_known_backend


def is_available() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_backend_available(backend: str) -> bool:
    """Whether a backend's library is installed. `init_process_group` accepts "nccl" without it."""
    if backend.lower() == Backend.NCCL:
        return is_nccl_available()
    return is_known_backend(backend.lower()) and is_available()


def is_nccl_available() -> bool:
    try:
        from refflow.distributed import nccl
    except ImportError:  # CUDA's bindings are not installed.
        return False
    return is_available() and not nccl.library.is_switched_off and nccl.library.api is not None
